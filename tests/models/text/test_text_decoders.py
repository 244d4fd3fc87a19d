"""Greedy float32 tokens equal transformers'."""

import json
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import omnihal
from omnihal.models.text import decoder
from omnihal.runtime.layers.pipeline import StepShape
from omnihal.runtime.tokens import Tokens
from tests.engines import drive
from tests.text_cases import greedy, save_random, smollm_folder

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "rms_norm_eps": 0.01}),
    "qwen3 with biases": ("qwen3", {"attention_bias": True}),
    "llama 3": ("llama", {"rope_scaling": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    "llama with biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
}


def tokens(output):
    return output.ids[:, 0].tolist()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "qwen3" else pytest.mark.heavy) for n in VARIANTS]
)
def test_random_checkpoints_match_alone_and_batched(target, tmp_path, name):
    kind, changes = VARIANTS[name]
    oracle = save_random(tmp_path, kind, shard_size="100KB", **changes)
    prompts = [random.Random(size).choices(range(203), k=size) for size in (1, 16, 75)]
    expected = [greedy(oracle, prompt, 8) for prompt in prompts]
    with drive(tmp_path, target, prefix_cache=False, prefill_chunk=32) as driver:
        requests = [driver.request(prompt, max_tokens=8) for prompt in prompts]
        assert [tokens(driver.run(request)[0]) for request in requests] == expected
        assert [tokens(output) for output in driver.run(*requests)] == expected
        assert driver.engine.stats().eager_decode_steps == 0 or not driver.engine.graphs.enabled


@pytest.mark.heavy
def test_the_repetition_penalty_covers_the_prompt_as_in_transformers(target, tmp_path):
    oracle, prompt = save_random(tmp_path, eos_token_id=None), list(range(10, 110))
    expected = greedy(oracle, prompt, 30, repetition_penalty=1.7)
    assert expected != greedy(oracle, prompt, 30)
    with drive(tmp_path, target) as driver:
        assert (
            tokens(driver.run(driver.request(prompt, max_tokens=30, repetition_penalty=1.7))[0]) == expected
        )


def test_the_repetition_penalty_covers_the_outputs_from_before_a_preemption(tmp_path):
    oracle, prompts = save_random(tmp_path, eos_token_id=None), [[1, 2, 3], [4, 5, 6]]
    expected = [greedy(oracle, prompt, 60, repetition_penalty=1.7) for prompt in prompts]
    with drive(tmp_path, {"device": "cpu"}, kv_tokens=96) as driver:
        outputs = driver.run(*(driver.request(p, max_tokens=60, repetition_penalty=1.7) for p in prompts))
        assert driver.engine.stats().preemptions > 0
    assert list(map(tokens, outputs)) == expected


@pytest.mark.heavy
def test_a_bidirectional_block_and_its_positions_reach_attention(target, tmp_path, monkeypatch):
    oracle, ids = save_random(tmp_path, eos_token_id=None), random.Random(0).choices(range(203), k=50)
    monkeypatch.setattr(decoder, "StepShape", partial(StepShape, longest_block=30))
    index = np.arange(50)
    in_block = (index >= 10) & (index < 40)
    last_visible, positions = (
        np.where(in_block, 39, index),
        np.where(in_block, 10, index - 29 * (index >= 40)),
    )
    prompt = replace(
        Tokens.causal(np.array(ids)[:, None]), positions=positions[:, None], last_visible=last_visible
    )
    expected = []
    for _ in range(6):
        known = prompt.extended(np.array(expected, np.int64)[:, None])
        hidden = torch.tensor(np.arange(len(known)) > known.last_visible[:, None])
        mask = torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf)[None, None]
        inputs = {"attention_mask": mask, "position_ids": torch.tensor(known.positions.T)}
        expected.append(int(oracle(torch.tensor(known.inputs.T), **inputs).logits[0, -1].argmax()))
    assert expected != greedy(oracle, ids, 6)
    with drive(tmp_path, target, prefill_chunk=16) as driver:
        request = replace(driver.request(ids, max_tokens=6), prompt=prompt)
        assert [tokens(driver.run(request)[0]) for _ in range(2)] == [expected, expected]


CHATS = [
    "What is the capital of France?",
    "Write a Python function that adds 1234 and 56.\n\n\tUse  tabs.",
    "Traduis en anglais : « où est la bibliothèque ? » 你好 🙂",
    [
        {"role": "system", "content": "Answer in one word."},
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": "Blue."},
        {"role": "user", "content": "Summarise: " + "The ferry leaves at nine and returns at five. " * 8},
    ],
]


@pytest.mark.heavy
@pytest.mark.slow
def test_real_smollm2_matches_alone_and_batched(target):
    folder = smollm_folder()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chats = [[{"role": "user", "content": chat}] if isinstance(chat, str) else chat for chat in CHATS]
    prompts = [
        tokenizer.apply_chat_template(c, add_generation_prompt=True, return_dict=True)["input_ids"]
        for c in chats
    ]
    expected = [greedy(oracle, prompt, 12) for prompt in prompts]
    del oracle
    with drive(folder, target, max_context=256) as driver:
        requests = [driver.request(chat, max_tokens=12) for chat in CHATS]
        assert [request.prompt.inputs[:, 0].tolist() for request in requests] == prompts
        assert [tokens(output) for output in driver.run(*requests)] == expected
        assert [tokens(driver.run(request)[0]) for request in requests] == expected


@pytest.mark.parametrize(
    "feature",
    [
        {"model_type": "unheard_of"},
        {"architectures": ["Qwen3ForSequenceClassification"]},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"rope_scaling": {"rope_type": "longrope", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
        {"partial_rotary_factor": 0.5},
        {"hidden_act": "gelu"},
        {"quantization_config": {"quant_method": "hqq"}},
        {"hidden_size": "wide"},
        {"num_key_value_heads": 4},
    ],
    ids=lambda feature: next(iter(feature)),
)
def test_a_feature_that_is_not_implemented_is_refused_by_name(tmp_path, feature):
    save_random(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | feature))
    with pytest.raises(omnihal.CheckpointError, match=f"config.json has {next(iter(feature))}"):
        omnihal.load(tmp_path, device="cpu")
