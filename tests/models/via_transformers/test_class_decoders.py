"""Decoders that run through transformers' own classes give transformers' float32 logprobs."""

import itertools
import json
import os
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import omnihal
from omnihal.platforms.ops.quantise import quantise
from tests.engines import drive
from tests.text_cases import greedy, save_random

WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [6.0] * 4}
FAMILIES = {
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 40, "final_logit_softcapping": 3.0},
    "phi3": {
        "sliding_window": 20,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 128,
        "rope_scaling": LONG_ROPE,
    },
    "smollm3": WINDOWS | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
    "olmo2": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "granite": {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "stablelm": {},
    "mixtral": {"num_local_experts": 4, "sliding_window": 20},
    "granitemoe": {"num_local_experts": 4},
}
SMALL = {"device": "cpu", "dtype": "float32", "max_batch": 2, "max_context": 64, "strict": True}
PROMPT = list(range(10, 50))


def save(folder, kind, **changes):
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    return save_random(folder, kind, **(ids | {"hidden_size": 96} | FAMILIES.get(kind, {}) | changes))


def assert_matches(oracle, prompt, result):
    ids = prompt + result.token_ids
    expected = oracle(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    assert result.token_ids == expected[len(prompt) - 1 :].argmax(-1).tolist()
    ours = [each.logprob for each in result.prompt_logprobs[1:] + result.logprobs]
    np.testing.assert_allclose(ours, expected[range(len(ids) - 1), ids[1:]], atol=2e-4, rtol=1e-5)


def rounded(matrix):
    return torch.nn.Parameter(quantise(matrix.contiguous(), "int8").dequantise(torch.float32), False)


def check(model, oracle, prompt=PROMPT):
    assert_matches(oracle, prompt, model.generate(prompt, max_tokens=4, logprobs=0, prompt_logprobs=0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=() if kind == "gemma3_text" else pytest.mark.heavy) for kind in FAMILIES],
)
def test_logprobs_match_in_a_batch_and_past_the_window(target, tmp_path, kind):
    oracle = save(tmp_path, kind)
    prompts = [random.Random(size).choices(range(203), k=size) for size in (1, 18, 45)]
    with omnihal.load(tmp_path, **(SMALL | target), prefill_chunk=32) as model:
        results = model.generate_many(prompts, max_tokens=5, logprobs=0, prompt_logprobs=0)
    for prompt, result in zip(prompts, results, strict=True):
        assert_matches(oracle, prompt, result)


def test_decode_steps_are_replayed_to_the_end_of_learnt_positions(target, platform, tmp_path):
    if not platform.info.graphs:
        pytest.skip("the device has no graphs")
    oracle = save(tmp_path, "gpt2", max_position_embeddings=44)
    with drive(tmp_path, target) as driver:
        (output,) = driver.run(driver.request(PROMPT))
        assert output.ids[:, 0].tolist() == greedy(oracle, PROMPT, 4)
        assert driver.engine.stats().eager_decode_steps == 0 or not driver.engine.graphs.enabled


def test_it_says_how_it_runs_and_ends_the_context_where_longrope_changes(tmp_path, caplog):
    save(tmp_path, "phi3")
    with pytest.raises(omnihal.InvalidRequest, match="max_context is 129, and the model's is 128"):
        omnihal.load(tmp_path, device="cpu", max_context=129)
    assert "Phi3ForCausalLM runs through transformers' own class" in caplog.text
    assert "context ends at 128 tokens" in caplog.text


def test_a_multimodal_checkpoint_writes_text_and_refuses_photos(tmp_path):
    text = save(tmp_path / "text", "gemma3_text", final_logit_softcapping=None).config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, image_token_index=202)
    oracle = transformers.Gemma3ForConditionalGeneration(config).eval().requires_grad_(False)
    for parameter in oracle.parameters():
        parameter.normal_(0, 0.25, generator=torch.Generator().manual_seed(parameter.numel()))
    oracle.save_pretrained(tmp_path)
    with omnihal.load(tmp_path, **SMALL) as model:
        check(model, oracle)
        with pytest.raises(omnihal.InvalidRequest, match="images"):
            model.generate(PROMPT, images=[b""])


def test_a_config_may_hold_an_infinity_and_no_experts(tmp_path):
    dense = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 32}
    oracle = save(tmp_path, "granitemoehybrid", layer_types=["attention"] * 2, mamba_n_heads=6, **dense)
    assert "Infinity" in (tmp_path / "config.json").read_text()
    with omnihal.load(tmp_path, **SMALL) as model:
        check(model, oracle)


def test_both_sleep_levels_keep_the_results(tmp_path):
    oracle = save(tmp_path, "gemma3_text")
    with omnihal.load(tmp_path, **SMALL) as model:
        for level in (1, 2):
            model.sleep(level=level)
            model.wake()
            check(model, oracle)


@pytest.mark.parametrize(
    ("kind", "path"), [("phi3", "model.layers.1.self_attn.o_proj"), ("gpt2", "transformer.h.1.attn.c_proj")]
)
def test_an_adapter_is_merged_whichever_way_a_square_weight_is_stored(tmp_path, kind, path):
    oracle, generator = save(tmp_path / "model", kind), torch.Generator().manual_seed(1)
    down, up = (torch.randn(shape, generator=generator) / 4 for shape in ((2, 96), (96, 2)))
    tensors = {f"base_model.model.{path}.lora_A.weight": down, f"base_model.model.{path}.lora_B.weight": up}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 2}))
    oracle.get_submodule(path).weight += (up @ down).T if kind == "gpt2" else up @ down
    with omnihal.load(tmp_path / "model", **SMALL, lora=tmp_path) as model:
        check(model, oracle)


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt2"])
def test_quantize_rounds_the_projections_and_the_head(tmp_path, kind):
    oracle = save(tmp_path, kind)
    for module in oracle.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = rounded(module.weight)
        elif isinstance(module, transformers.Conv1D):
            module.weight.copy_(rounded(module.weight.T).T)
    with omnihal.load(tmp_path, **SMALL, quantize="int8") as model:
        model.sleep()
        model.wake()
        check(model, oracle)


def test_an_fp8_checkpoint_is_read_under_the_names_that_its_class_changes(tmp_path):
    save(tmp_path, "mixtral")
    exact = load_file(file := tmp_path / "model.safetensors")
    narrow = {name: (exact[name] * 4).to(torch.float8_e4m3fn) for name in exact if ".experts." in name}
    save_file(exact | {name: values.float() / 4 for name, values in narrow.items()}, file)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    (folder := tmp_path / "fp8").mkdir()
    scales = {f"{name}_scale": torch.tensor(0.25) for name in narrow}
    save_file(exact | narrow | scales, folder / "model.safetensors")
    config = oracle.config.to_dict() | {"quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(config))
    with omnihal.load(folder, **SMALL) as model:
        check(model, oracle)
    expert = "model.layers.0.mlp.experts.1.down_proj"
    factors = {f"{expert}.lora_up.weight": torch.ones(96, 1), f"{expert}.lora_down.weight": torch.ones(1, 80)}
    save_file(factors, lora := tmp_path / "lora.safetensors")
    with pytest.raises(omnihal.CheckpointError, match="an expert that is stored quantised"):
        omnihal.load(folder, **SMALL, lora=lora)


@pytest.mark.slow
def test_it_runs_in_a_worker_process(tmp_path):
    oracle = save(tmp_path, "phi3")
    with omnihal.load(tmp_path, **SMALL, worker="process") as model:
        check(model, oracle)


@pytest.mark.parametrize(("layer", "where"), [(0, "results in layer 1"), (1, "logits")])
def test_a_class_that_mixes_tokens_a_little_is_refused_in_16_bits(tmp_path, monkeypatch, layer, where):
    mlp = type(save(tmp_path, "olmo2").model.layers[0].mlp)
    plain, layers = mlp.forward, itertools.cycle(range(2))
    monkeypatch.setattr(
        mlp, "forward", lambda self, x: plain(self, x + (next(layers) == layer) * x.roll(1, 1) / 16)
    )
    with pytest.raises(omnihal.CheckpointError, match=f"Olmo2ForCausalLM .* other {where} over omnihal's"):
        omnihal.load(tmp_path, **(SMALL | {"dtype": "bfloat16"}))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_alone_is_not_refused(tmp_path, dtype):
    oracle = save(tmp_path, "granite")
    with omnihal.load(tmp_path, **(SMALL | {"dtype": dtype})) as model:
        assert model.generate(PROMPT, max_tokens=1).token_ids == greedy(oracle, PROMPT, 1)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "gemma2"}, "Gemma2ForCausalLM .* soft-caps"),
        ({"model_type": "mixtral", "hidden_act": "gelu"}, "not plain SwiGLU"),
        ({"model_type": "olmo2", "max_position_embeddings": 10**12}, "not from 2 to"),
        ({"model_type": "gpt_oss"}, "attention sinks"),
        ({"model_type": "deepseek_v3"}, "keys of .* and values of"),
        ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, "conv layers"),
        ({"model_type": "llama4_text"}, "chunked_attention layers"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "neither causal nor"),
        ({"model_type": "bloom", "max_position_embeddings": 64}, "outside the attention interface"),
        ({"model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"]}, "has architectures"),
        ({"model_type": "gpt2", "n_embd": "wide"}, "does not take this config.json"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, "own code is never run"),
    ],
)
def test_what_cannot_run_is_refused_by_name_from_its_config(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    with pytest.raises(omnihal.CheckpointError, match=cause):
        omnihal.load(tmp_path, device="cpu")


def test_ranks_are_refused(tmp_path):
    save(tmp_path, "olmo2")
    with pytest.raises(omnihal.InvalidRequest, match="tensor_parallel is 2, and Olmo2ForCausalLM runs"):
        omnihal.load(tmp_path, device="cpu", tensor_parallel=2)


@pytest.mark.parametrize(
    ("name", "module", "cause"),
    [
        ("transformers", None, "so install it: pip install 'transformers"),
        ("transformers", SimpleNamespace(__version__="5.2.0"), "5.2.0 is too old: pip install"),
        ("omnihal.models.via_transformers.config", None, "cannot use 5"),
    ],
)
def test_a_transformers_that_is_absent_or_does_not_fit_is_named(tmp_path, monkeypatch, name, module, cause):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    monkeypatch.setitem(sys.modules, name, module)
    with pytest.raises(omnihal.CheckpointError, match=cause):
        omnihal.load(tmp_path, device="cpu")


@pytest.mark.heavy
@pytest.mark.slow
def test_real_gpt2_matches_and_follows_a_regex(target):
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("GPT-2 needs a download")
    name, text = "openai-community/gpt2", "The capital of France is Paris, and the capital of Italy is"
    with omnihal.load(name, **(SMALL | target)) as model:
        prompt = model.tokenize(text)
        result = model.generate(text, max_tokens=6, logprobs=0, prompt_logprobs=0)
        assert model.generate(text, regex=" (Oslo|Rome|Lima)").text == " Rome"
    assert prompt == transformers.AutoTokenizer.from_pretrained(name).encode(text)
    assert_matches(
        transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False), prompt, result
    )
