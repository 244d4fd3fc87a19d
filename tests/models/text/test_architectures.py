"""Float32 logprobs equal transformers' with experts, sliding windows and YaRN."""

import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import omnihal
from omnihal.plan import Plan
from omnihal.platforms import open_platform
from omnihal.runtime.loading.weights import WeightLoader
from omnihal.runtime.settings import Settings
from tests.engines import drive
from tests.ranks import forked_ranks
from tests.shards import build, loader_of, logits, sharded_logits
from tests.text_cases import configure, save_random

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MODELS = {
    "experts": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "mistral": ("mistral", {"sliding_window": 20, "rope_scaling": YARN, "max_position_embeddings": 40}),
    "some windows": ("qwen3", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
}
PROMPTS = [random.Random(size).choices(range(203), k=size) for size in (3, 18, 70)]
IDS = PROMPTS[-1]
GREEDY = {"max_tokens": 6, "logprobs": 0, "prompt_logprobs": 0, "temperature": 0}


def saved(folder, name, **more):
    kind, changes = MODELS[name]
    return save_random(folder, kind, eos_token_id=None, **changes | more)


def assert_logprobs(model, oracle, prompts, **options):
    texts = model.generate_many(prompts, **GREEDY | options)
    for prompt, text in zip(prompts, texts, strict=True):
        ids = torch.tensor(prompt + text.token_ids)
        expected = oracle(ids[None, :-1]).logits[0].log_softmax(-1)
        ours = [each.logprob for each in (text.prompt_logprobs or [])[1:] + text.logprobs]
        np.testing.assert_allclose(ours, expected.gather(1, ids[1:, None])[-len(ours) :, 0], atol=2e-4)
        assert text.token_ids == expected[len(prompt) - 1 :].argmax(-1).tolist()
    return texts


def assert_logits(ours, oracle):
    torch.testing.assert_close(ours, oracle(torch.tensor([IDS])).logits[0].detach(), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "name", ["experts", "mistral", pytest.param("some windows", marks=pytest.mark.heavy)]
)
def test_logprobs_match_in_chunks_packed_steps_and_graphs(target, tmp_path, name):
    oracle = saved(tmp_path, name)
    with omnihal.load(
        tmp_path, **target, dtype="float32", strict=True, max_batch=4, prefill_chunk=32
    ) as model:
        assert_logprobs(model, oracle, PROMPTS)
        assert model.stats().eager_decode_steps == 0 or not open_platform(**target).info.graphs


@pytest.mark.parametrize("name", ["experts", "mistral"])
def test_logprobs_match_after_prefix_reuse_preemption_and_sleep(tmp_path, name):
    oracle = saved(tmp_path, name)
    with omnihal.load(tmp_path, device="cpu", dtype="float32", max_batch=2, kv_tokens=112) as model:
        model.generate(IDS, max_tokens=1)
        assert assert_logprobs(model, oracle, [IDS], prompt_logprobs=None)[0].cached_tokens == 64
        assert_logprobs(model, oracle, PROMPTS[:2], max_tokens=70)
        assert model.stats().preemptions > 0
        for level in (1, 2):
            model.sleep(level)
            model.wake()
            assert_logprobs(model, oracle, PROMPTS[:1])


@pytest.mark.heavy
@pytest.mark.slow
def test_logprobs_match_on_two_ranks(target, tmp_path):
    info = open_platform(**target).info
    if not (info.is_host or info.simulated or info.device_count > 1):
        pytest.skip("it needs two devices")
    with forked_ranks():
        for name in ("experts", "mistral"):
            oracle, settings = (
                saved(tmp_path / name, name),
                {"dtype": "float32", "strict": True, "max_batch": 2},
            )
            with omnihal.load(tmp_path / name, **target, **settings, tensor_parallel=2) as model:
                assert_logprobs(model, oracle, PROMPTS[1:])


@pytest.mark.parametrize("fused", [False, True], ids=["the hub's layout", "fused"])
def test_shards_of_either_layout_take_an_adapter_for_experts_and_router(tmp_path, fused):
    oracle = saved(tmp_path, "experts", mlp_only_layers=[], decoder_sparse_step=2, norm_topk_prob=False)
    oracle.save_pretrained(base := tmp_path / "base", save_original_format=not fused)
    assert_logits(sharded_logits(loader_of(base), 2, IDS), oracle)
    mlp, adapter, generator = oracle.model.layers[1].mlp, {}, torch.Generator().manual_seed(0)
    for name, weight in {
        "gate": mlp.gate.weight,
        "experts.2.up_proj": mlp.experts.gate_up_proj[2, 24:],
        "experts.5.down_proj": mlp.experts.down_proj[5],
    }.items():
        up, down = (0.3 * torch.randn(size, 2, generator=generator) for size in weight.shape)
        adapter[f"model.layers.1.mlp.{name}.lora_up.weight"] = up
        adapter[f"model.layers.1.mlp.{name}.lora_down.weight"] = down.T.contiguous()
        weight += up @ down.T
    save_file(adapter, lora := tmp_path / "lora.safetensors")
    Plan.make(base, Settings(device="cpu", lora=str(lora)))
    assert_logits(sharded_logits(loader_of(base, lora=str(lora)), 2, IDS), oracle)


def block_fp8(weight):
    """As Qwen stores it: the values, and a scale for each block of 128 by 128."""
    blocks = weight.view(len(weight) // 128, 128, -1, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    values = (blocks / scales).to(torch.float8_e4m3fn)
    return values.view(weight.shape), scales[:, 0, :, 0], (values.float() * scales).view(weight.shape)


@pytest.mark.heavy
def test_block_fp8_experts_stay_packed_and_equal_their_dequantised_twins(target, tmp_path):
    saved(twin := tmp_path / "twin", "experts", hidden_size=128, moe_intermediate_size=128)
    plain, packed = load_file(twin / "model.safetensors"), load_file(twin / "model.safetensors")
    for name in [name for name in plain if ".experts." in name]:
        packed[name], packed[f"{name}_scale_inv"], plain[name] = block_fp8(plain[name] / 4)
    save_file(plain, twin / "new", {"format": "pt"})
    (twin / "new").replace(twin / "model.safetensors")
    save_file(packed, tmp_path / "model.safetensors")
    shutil.copy(twin / "config.json", tmp_path)
    configure(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})

    oracle, experts = (
        AutoModelForCausalLM.from_pretrained(twin),
        build(loader_of(tmp_path)).stack.layers[1].experts,
    )
    assert (experts.gate_up.layout, experts.down.layout) == ("fp8", "fp8")
    assert_logits(sharded_logits(loader_of(tmp_path), 2, IDS), oracle)
    with omnihal.load(tmp_path, **target, dtype="float32", strict=True, max_batch=1) as model:
        assert_logprobs(model, oracle.requires_grad_(False), PROMPTS[1:2])

    name = "model.layers.1.mlp.experts.3.up_proj"
    factors = {f"{name}.lora_up.weight": torch.ones(128, 1), f"{name}.lora_down.weight": torch.ones(1, 128)}
    save_file(factors, lora := twin / "lora.safetensors")
    with pytest.raises(omnihal.CheckpointError, match=f"{name}.weight, an expert that is stored quantised"):
        build(loader_of(tmp_path, lora=str(lora)))


@pytest.mark.parametrize("layout", ["fp8", "int8", "int4"])
def test_quantize_packs_the_experts_of_either_layout_alike_and_not_the_router(tmp_path, layout):
    saved(tmp_path / "hub", "experts").save_pretrained(tmp_path / "fused", save_original_format=False)
    hub, fused = (loader_of(tmp_path / name, quantize=layout) for name in ("hub", "fused"))
    experts = (decoder := build(hub)).stack.layers[1].experts
    assert (experts.gate_up.layout, experts.down.layout, experts.router.dtype) == (
        layout,
        layout,
        torch.float32,
    )
    torch.testing.assert_close(sharded_logits(fused, 2, IDS), logits(decoder, IDS), atol=2e-4, rtol=0)


def test_an_adapter_for_the_fused_experts_is_refused_by_name(tmp_path):
    saved(tmp_path, "experts")
    (folder := tmp_path / "adapter").mkdir()
    tensors = {f"base_model.model.model.layers.1.mlp.experts.lora_{x}.weight": torch.ones(2, 2) for x in "AB"}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"r": 2, "target_parameters": ["mlp.experts.down_proj"]}')
    with pytest.raises(omnihal.CheckpointError, match=r"target_parameters.*merge it with PEFT"):
        omnihal.load(tmp_path, device="cpu", lora=str(folder))


@pytest.mark.parametrize(
    ("name", "absent", "changes"),
    [
        (
            "experts",
            ["num_local_experts"],
            {"num_experts": 6, "use_sliding_window": True, "sliding_window": 7},
        ),
        ("mistral", [], {"sliding_window": None}),
        ("mistral", [], {"layer_types": ["sliding_attention", "full_attention"]}),
        ("mistral", [], {"rope_scaling": {"type": "yarn", "factor": 2, "rope_theta": 100.0}}),
        ("mistral", [], {"rope_parameters": YARN | {"factor": None, "beta_fast": 4, "truncate": False}}),
        ("mistral", [], {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_slow": 0.1}}),
        ("mistral", [], {"rope_parameters": YARN | {"attention_factor": 0.7}}),
        ("some windows", ["layer_types"], {}),
        ("some windows", ["layer_types"], {"use_sliding_window": False}),
    ],
)
def test_a_key_applies_as_in_transformers(tmp_path, name, absent, changes):
    saved(tmp_path, name)
    configure(tmp_path, *absent, **changes)
    assert_logits(logits(build(loader_of(tmp_path)), IDS), AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("experts", "num_experts_per_tok", 7),
        ("mistral", "sliding_window", 0),
        ("some windows", "layer_types", ["full_attention", "linear_attention"]),
    ],
)
def test_a_key_that_makes_no_sense_is_refused_by_name(tmp_path, name, key, value):
    saved(tmp_path, name)
    configure(tmp_path, **{key: value})
    with pytest.raises(omnihal.CheckpointError, match=f"config.json has {key}"):
        omnihal.load(tmp_path, device="cpu")


def test_yarn_gives_its_longer_context(tmp_path):
    saved(tmp_path, "mistral")
    with pytest.raises(omnihal.InvalidRequest, match="the model's is 128"):
        omnihal.load(tmp_path, device="cpu", max_context=129)


def test_a_warm_up_meets_every_kind_of_layer(tmp_path):
    saved(tmp_path, "experts")
    with drive(tmp_path, {"device": "cpu"}, max_batch=1, max_context=128, prefill_chunk=128) as driver:
        driver.engine.warm_up()
        settled = driver.engine.kernels()
        driver.run(driver.request(IDS, max_tokens=2))
        assert driver.engine.kernels() == settled


def test_memory_must_hold_all_experts_and_a_step_reads_the_chosen():
    plan = Plan.make("Qwen3-30B-A3B", Settings(device="cpu", random_weights=True))
    config = plan.processor.model_config
    assert round(config.weights_per_step / 1e9, 2) == 3.04
    with pytest.raises(omnihal.InvalidRequest, match=r"need at least 56\.9 GiB"):
        config.build(
            WeightLoader(plan.checkpoint, torch.bfloat16, torch.device("meta"), memory=40 << 30), None, 1
        )
    with pytest.raises(omnihal.InvalidRequest, match=r"MLP of 768 do not split"):
        config.check_split(Settings(tensor_parallel=3))
