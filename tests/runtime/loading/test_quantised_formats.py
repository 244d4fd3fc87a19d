"""Quantised checkpoints, which their formats' own libraries wrote, give those libraries' logprobs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import omnihal
from omnihal.plan import Plan
from omnihal.platforms.ops.quantised_weight import QuantisedWeight
from omnihal.runtime.settings import Settings
from tests.shards import build, loader_of, logits, sharded_logits

DATA = Path(__file__).parents[2] / "data/quantised"
NAMES = sorted(config.parent.name for config in DATA.glob("*/config.json"))
CLOSE = {"atol": 2e-5, "rtol": 0}
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def data(request):
    return Path(request.config.getoption("quantised_checkpoints") or DATA)


@pytest.fixture
def edited(data, tmp_path):
    """Copies a checkpoint, with functions that change its quantization_config and its tensors."""

    def edited(name, config=None, tensors=None):
        folder = shutil.copytree(data / name, tmp_path / name)
        document = json.loads((folder / "config.json").read_text())
        stored = load_file(data / name / "model.safetensors")
        for change, value in ((config, document["quantization_config"]), (tensors, stored)):
            if change:
                change(value)
        (folder / "config.json").write_text(json.dumps(document))
        save_file(stored, folder / "model.safetensors")
        return folder

    return edited


def golden(folder):
    tensors = load_file(folder / "golden.safetensors")
    return tensors["ids"].tolist(), tensors["logprobs"]


def assert_model_gives_golden(model, folder):
    """Through a prefill, and through a decode step."""
    ids, expected = golden(folder)
    every = list(range(expected.shape[1]))
    reply = model.generate(ids, max_tokens=1, prompt_logprobs=0, logprob_token_ids=every)
    prompt = torch.tensor([token.logprob for token in reply.prompt_logprobs[1:]])
    torch.testing.assert_close(prompt, expected[range(len(ids) - 1), ids[1:]], **CLOSE)
    forced = {"logit_bias": {ids[-1]: 100}, "temperature": 0, "ignore_eos": True}
    last = model.generate(ids[:-1], max_tokens=2, logprob_token_ids=every, **forced).logprobs[-1]
    torch.testing.assert_close(torch.tensor([last.named[id] for id in every]), expected[-1], **CLOSE)
    assert model.stats().fallbacks == ()


def assert_gives_golden(folder):
    ids, expected = golden(folder)
    torch.testing.assert_close(logits(build(loader_of(folder)), ids).log_softmax(-1), expected, **CLOSE)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "awq" else pytest.mark.heavy) for name in NAMES]
)
def test_logprobs_equal_the_oracles(target, data, name):
    with omnihal.load(data / name, **target, dtype="float32", max_batch=1, strict=True) as model:
        assert_model_gives_golden(model, data / name)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", NAMES)
def test_shards_that_cut_through_groups_equal_the_oracles(data, name, ranks):
    ids, expected = golden(data / name)
    actual = sharded_logits(loader_of(data / name), ranks, ids)
    torch.testing.assert_close(actual.log_softmax(-1), expected, **CLOSE)


@pytest.mark.slow
def test_two_processes_equal_the_oracle(data):
    with omnihal.load(data / "gptq", device="cpu", tensor_parallel=2, max_batch=1) as model:
        assert_model_gives_golden(model, data / "gptq")


@pytest.mark.heavy
def test_both_levels_of_sleep_keep_the_weights(target, data):
    with omnihal.load(data / "awq", **target, dtype="float32", max_batch=1) as model:
        for level in (1, 2):
            model.sleep(level)
            model.wake()
            assert_model_gives_golden(model, data / "awq")


@pytest.mark.parametrize(
    ("name", "most_bits"),
    [("awq", 4.75), ("gptq", 4.5), ("ct-w8a8", 8.5), ("moe-block-fp8", 9), ("moe-awq", 4.75)],
)
def test_matrices_stay_packed(data, name, most_bits):
    (layer,) = build(loader_of(data / name)).stack.layers
    mlp = (
        (layer.experts.gate_up, layer.experts.down)
        if layer.experts
        else (layer.gate_up.weight, layer.down.weight)
    )
    for matrix in (layer.qkv.weight, layer.out.weight, *mlp):
        assert 8 * matrix.nbytes <= most_bits * matrix.shape[0] * matrix.shape[1]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["awq", "block-fp8"])
def test_a_small_adapter_is_not_rounded_away(data, tmp_path, name, ranks):
    """The same adapter, merged into the dequantised weights, is the oracle."""
    with loader_of(data / name).open() as weights:
        plain = {key: weights.take(key, *shape) for key, shape in weights.source.shapes.items()}
    generator, adapter = torch.Generator().manual_seed(0), {}
    for key in (
        key
        for key in plain
        if key.endswith(("q_proj.weight", "v_proj.weight", "up_proj.weight", "down_proj.weight"))
    ):
        up, down = (0.03 * torch.randn(size, 3, generator=generator) for size in plain[key].shape)
        adapter |= {
            key.replace("weight", "lora_up.weight"): up,
            key.replace("weight", "lora_down.weight"): down.T.contiguous(),
        }
        plain[key] += 0.5 * up @ down.T
    save_file(adapter, lora := tmp_path / "lora.safetensors")
    save_file(plain, tmp_path / "model.safetensors")
    shutil.copy(data / name / "config.json", tmp_path)
    ids, before = golden(data / name)
    expected = logits(build(loader_of(tmp_path)), ids).log_softmax(-1)
    assert (expected - before).abs().max() > 100 * CLOSE["atol"]
    loader = loader_of(data / name, lora=str(lora), lora_scale=0.5)
    torch.testing.assert_close(sharded_logits(loader, ranks, ids).log_softmax(-1), expected, **CLOSE)
    assert isinstance(build(loader).stack.layers[0].qkv.weight, QuantisedWeight)


def test_gptq_v2_stores_its_zero_points_as_they_are(edited):
    def raise_zeros(tensors):
        tensors.update(
            {
                key: (value.view(torch.uint8) + 0x11).view(torch.int32)
                for key, value in tensors.items()
                if "qzeros" in key
            }
        )

    assert_gives_golden(
        edited("gptq", lambda config: config.update(checkpoint_format="gptq_v2"), raise_zeros)
    )


def test_fp8_with_one_scale_a_tensor_loads(edited):
    def as_autofp8(config):
        config.clear()
        config.update(quant_method="fp8", activation_scheme="static", ignored_layers=["lm_head"])

    assert_gives_golden(edited("ct-fp8", as_autofp8))


def test_gptq_settings_may_have_their_own_file(edited):
    folder = edited("gptq")
    document = json.loads((folder / "config.json").read_text())
    settings = document.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(document))
    with pytest.raises(omnihal.CheckpointError, match="lacks quantization_config"):
        build(loader_of(folder))
    del settings["quant_method"]
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    assert_gives_golden(folder)


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("awq", "quant_method", "bitsandbytes"),
        ("awq", "quant_method", "mxfp4"),
        ("awq", "version", "gemv"),
        ("awq", "bits", 3),
        ("awq", "zero_point", False),
        ("awq", "group_size", 0),
        ("gptq", "bits", 3),
        ("gptq", "desc_act", True),
        ("gptq", "checkpoint_format", "marlin"),
        ("block-fp8", "fmt", "e5m2"),
        ("block-fp8", "scale_fmt", "ue8m0"),
        ("block-fp8", "weight_block_size", [128]),
        ("ct-w4a16", "format", "nvfp4-pack-quantized"),
        ("ct-w4a16", "transform_config", {"config_groups": {}}),
        ("ct-w4a16", "sparsity_config.format", "sparse-24-bitmask"),
        ("ct-w4a16", "config_groups.*.format", "int-quantized"),
        ("ct-w4a16", "config_groups.*.weights.actorder", "group"),
        ("ct-w4a16", "config_groups.*.weights.num_bits", 3),
        ("ct-fp8", "config_groups.*.weights.num_bits", 4),
        ("ct-fp8", "config_groups.*.weights.symmetric", False),
        ("ct-fp8", "config_groups.*.weights.strategy", "tensor_group"),
    ],
)
def test_another_variant_is_refused_by_name_from_its_config_alone(edited, name, path, value):
    *sections, key = path.split(".")

    def change(config):
        for section in sections:
            config = next(iter(config.values())) if section == "*" else config.setdefault(section, {})
        config[key] = value

    ((folder := edited(name, change)) / "model.safetensors").unlink()
    with pytest.raises(omnihal.CheckpointError, match=rf"config.json has quantization_config\S*\.{key} = "):
        Plan.make(folder, Settings(device="cpu"))


@pytest.mark.parametrize(
    ("name", "part", "change", "cause"),
    [
        ("gptq", "g_idx", lambda groups: groups.flip(0), "scatters each group's inputs"),
        ("awq", "scales", lambda scales: scales[:2], "zero points for"),
        ("gptq", "qzeros", lambda zeros: zeros[:, :6], "3 bits a weight"),
        ("awq", "qweight", lambda words: words[:64], "the config says"),
        ("awq", "qzeros", torch.flatten, "not a matrix"),
        ("block-fp8", "weight_scale_inv", lambda scales: scales.T, "not what the config says"),
        ("block-fp8", "weight", lambda values: values.float().to(torch.float8_e5m2), "float8_e5m2"),
        ("ct-w4a16", "weight_packed", lambda words: words[:, :9], r"packs \[64, 96\]"),
    ],
)
def test_tensors_that_disagree_with_the_config_are_named(edited, name, part, change, cause):
    key = f"{DOWN}.{part}"
    folder = edited(name, tensors=lambda tensors: tensors.update({key: change(tensors[key]).contiguous()}))
    with pytest.raises(omnihal.CheckpointError, match=f"{DOWN}.*{cause}"):
        build(loader_of(folder))


def test_a_bias_that_the_model_lacks_must_be_zero(edited):
    folder = edited("gptq", tensors=lambda tensors: tensors[f"{DOWN}.bias"].fill_(1))
    with pytest.raises(omnihal.CheckpointError, match=f"unexpected tensors: {DOWN}.bias"):
        build(loader_of(folder))


def test_quantize_may_only_repeat_what_a_checkpoint_is(data):
    with pytest.raises(omnihal.InvalidRequest, match=r"quantize is int8, and .* is int4 already \(awq\)"):
        omnihal.load(data / "awq", device="cpu", quantize="int8")
    ids, expected = golden(data / "awq")
    actual = logits(build(loader_of(data / "awq", quantize="int4")), ids)
    torch.testing.assert_close(actual.log_softmax(-1), expected, **CLOSE)


def test_random_weights_take_the_checkpoints_layout(data):
    assert build(loader_of(data / "awq", random=True)).stack.layers[0].qkv.weight.layout == "int4"
