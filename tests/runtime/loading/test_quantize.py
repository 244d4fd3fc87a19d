"""`quantize` rounds the layers' matrices as they are read, and leaves the rest."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import omnihal
from omnihal.plan import Plan
from omnihal.platforms.ops.quantise import quantise
from omnihal.platforms.ops.quantised_weight import QuantisedWeight
from omnihal.runtime.loading import weights
from omnihal.runtime.settings import Settings
from tests.engines import drive
from tests.shards import build, loader_of, logits, sharded_logits
from tests.text_cases import save_random

IDS = list(range(0, 203, 17))
Q = "model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its head is tied, and no width is a multiple of 128."""
    folder = tmp_path_factory.mktemp("base")
    save_random(folder, "qwen2", hidden_size=64, intermediate_size=96, tie_word_embeddings=True)
    return folder


def rounded_by_hand(base, folder, tensors, layout):
    head = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = (
        head.clone() if layout == "fp8" else quantise(head, "int8").dequantise(head.dtype)
    )
    for name in (name for name in tensors if name.endswith("proj.weight")):
        tensors[name] = quantise(tensors[name], layout).dequantise(torch.float32)
    save_file(tensors, folder / "model.safetensors")
    shutil.copy(base / "config.json", folder)
    return logits(build(loader_of(folder)), IDS)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("layout", ["fp8", "int8", "int4"])
def test_the_adapter_is_merged_and_then_whole_rows_are_rounded(base, tmp_path, monkeypatch, layout, ranks):
    monkeypatch.setattr(weights, "_AT_A_TIME", 1000)  # So that each matrix takes several runs of rows.
    tensors, generator = load_file(base / "model.safetensors"), torch.Generator().manual_seed(0)
    up, down = (torch.randn(shape, generator=generator).bfloat16() / 8 for shape in ((96, 1), (1, 64)))
    save_file(
        {f"{Q}.lora_up.weight": up, f"{Q}.lora_down.weight": down}, lora := tmp_path / "lora.safetensors"
    )
    tensors[f"{Q}.weight"] += up.float() @ down.float()
    expected = rounded_by_hand(base, tmp_path, tensors, layout)
    actual = sharded_logits(loader_of(base, quantize=layout, lora=str(lora)), ranks, IDS)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def quantised_paths(value, path=""):
    if isinstance(value, QuantisedWeight):
        return {path}
    if isinstance(value, list | tuple):
        return set().union(*(quantised_paths(item, path) for item in value))
    if not type(value).__module__.startswith(("omnihal.models", "omnihal.runtime.layers")):
        return set()
    return set().union(*(quantised_paths(item, f"{path}.{name}") for name, item in vars(value).items()))


def layers_of(*stacks):
    return {
        f".{stack}.layers.{name}.weight" for stack in stacks for name in ("qkv", "out", "gate_up", "down")
    }


@pytest.mark.heavy
def test_speech_keeps_its_heads_codec_and_encoders(target):
    with drive("tiny-cloning", target, quantize="int4") as driver:
        assert quantised_paths(driver.pipeline) == layers_of("generator.stack", "generator.predictor.stack")


@pytest.mark.heavy
def test_both_branches_of_an_image_model_are_quantised(target):
    with drive("tiny-image", target, quantize="fp8") as driver:
        assert quantised_paths(driver.pipeline) == layers_of("generator.stack", "diffusion.stack")


@pytest.mark.slow
def test_quantised_speech_and_pictures_stay_near_the_unquantised():
    def run(quantize):
        settings = {"device": "cpu", "random_weights": True, "quantize": quantize, "max_batch": 1}
        with (
            omnihal.load("tiny-speech", **settings) as speaker,
            omnihal.load("tiny-image", **settings) as painter,
        ):
            codes = speaker.speak("Hello.", max_frames=1, temperature=0).codes
            return int(codes[0, 0]), painter.image("A cat", size=(64, 64), steps=1, seed=0).pixels

    (code, pixels), (exact_code, exact_pixels) = run("int8"), run(None)
    assert code == exact_code and 0 < abs(pixels - exact_pixels).mean() < 0.02 * exact_pixels.std()


@pytest.mark.parametrize("layout", [None, "fp8", "int8", "int4"])
def test_the_floor_counts_the_bytes_that_a_step_reads(layout):
    plan = Plan.make("Qwen3-0.6B", Settings(device="cpu", random_weights=True, quantize=layout))
    decoder = build(
        weights.WeightLoader(plan.checkpoint, torch.bfloat16, torch.device("meta"), True, quantize=layout)
    )
    linears = [
        each for layer in decoder.stack.layers for each in (layer.qkv, layer.out, layer.gate_up, layer.down)
    ]
    held = sum(each.weight.nbytes for each in (*linears, decoder.head))
    assert math.isclose(plan.bytes_per_step(torch.bfloat16), held, rel_tol=0.005)


def test_a_model_that_fits_only_when_quantised_is_told_so(base):
    with pytest.raises(omnihal.InvalidRequest, match="set quantize"):
        build(loader_of(base, memory=150_000))
    assert build(loader_of(base, memory=150_000, quantize="int4")).head.weight.layout == "int8"


def test_an_unknown_layout_is_refused():
    with pytest.raises(omnihal.InvalidRequest, match="fp8, int8, int4"):
        omnihal.load("tiny-text", random_weights=True, quantize="awq")


def test_a_warm_up_meets_a_later_layer_that_is_stored_differently(base, tmp_path):
    tensors = load_file(base / "model.safetensors")
    down = quantise(tensors[name := "model.layers.1.mlp.down_proj.weight"], "int8")
    save_file(tensors | {name: down.values, f"{name}_scale": down.scales}, tmp_path / "model.safetensors")
    group = {"weights": {"num_bits": 8, "strategy": "channel"}}
    stated = {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"one": group}}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | stated))
    with drive(tmp_path, {"device": "cpu"}, max_batch=1, max_context=128, prefill_chunk=128) as driver:
        driver.engine.warm_up()
        settled = driver.engine.kernels()
        driver.run(driver.request(list(range(100)), max_tokens=2, prompt_logprobs=0))
        assert driver.engine.kernels() == settled
