"""Each key of generation_config.json is applied as transformers applies it, or is refused by name."""

import json

import pytest
import torch
from transformers import GenerationConfig

import omnihal
from omnihal.models.families import find_checkpoint, open_processor
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.messages import Sampling
from tests.text_cases import greedy, save_random

PROMPT = [11, 12, 13]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    oracle = save_random(folder)
    return folder, oracle, greedy(oracle, PROMPT, 8)


KEYS = {
    "suppress_tokens": lambda free: {"suppress_tokens": [free[0], free[2]], "max_new_tokens": 8},
    "begin_suppress_tokens": lambda free: {"begin_suppress_tokens": free[:4], "max_new_tokens": 8},
    "bad_words_ids": lambda free: {"bad_words_ids": [free[1:3], [0]], "max_new_tokens": 8},
    "a bad word that is the end": lambda free: {
        "bad_words_ids": [[free[2]], [0]],
        "eos_token_id": free[2],
        "max_length": 12,
    },
    "min_new_tokens": lambda free: {"min_new_tokens": 4, "eos_token_id": free[:4], "max_new_tokens": 8},
    "min_length": lambda free: {"min_length": 5, "eos_token_id": free[1:3], "max_new_tokens": 8},
    "max_length": lambda free: {"max_length": 7},
    "max_new_tokens first": lambda free: {"max_length": 4, "max_new_tokens": 6},
    "min_p": lambda free: {"do_sample": True, "min_p": 1.0, "max_new_tokens": 6},
}


@pytest.mark.heavy
@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
def test_a_reply_equals_that_of_transformers(saved, keys):
    folder, oracle, free = saved
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 5} | keys(free)))
    oracle.generation_config, prompt = GenerationConfig.from_pretrained(folder), torch.tensor([PROMPT])
    expected = oracle.generate(prompt, attention_mask=torch.ones_like(prompt))[0, len(PROMPT) :].tolist()
    with omnihal.load(folder, device="cpu", dtype="float32", max_batch=1, max_context=32) as model:
        assert model.generate(PROMPT).token_ids == expected != free


def processor(keys, file="generation_config.json"):
    files = {"config.json": {**find_checkpoint("tiny-text", True).json("config.json"), "eos_token_id": 9}}
    return open_processor(Checkpoint("test", built_in=files | {file: files.get(file, {}) | keys}), True)


def request(keys, **options):
    return processor(keys).request(PROMPT, options, 100, False)


def test_without_the_file_the_keys_are_read_from_the_models_config():
    model = processor({"suppress_tokens": [7], "max_length": 20}, "config.json")
    built = model.request(PROMPT, {}, 100, False)
    assert built.banned == ((7,),) and built.max_outputs > 100  # 20 is what transformers 4 wrote for none.


def test_a_callers_lengths_override_the_checkpoints():
    keys = {"max_length": 3, "min_new_tokens": 4}
    built = request(keys, max_tokens=9, min_tokens=0)
    assert (built.min_outputs, built.max_outputs) == (0, 9)
    assert request({"max_new_tokens": 2}, min_tokens=5).max_outputs == 5
    with pytest.raises(omnihal.InvalidRequest, match=r"max_length of 3 .* or set max_tokens"):
        request(keys)


@pytest.mark.parametrize(
    ("options", "text"),
    [({}, "AB"), ({"stop": "E"}, "AB"), ({"stop": "B"}, "A"), ({"ignore_eos": True}, "ABCDE")],
)
def test_the_checkpoints_stop_strings_end_a_reply_as_its_stop_tokens_do(options, text):
    model = processor({"stop_strings": ["CD"]})
    reply = model.reply_text(PROMPT, options, model.request(PROMPT, options, 100, False))
    assert reply.add([ord(letter) - 32 for letter in "ABCDE"], last=True) == text


@pytest.mark.parametrize(
    ("keys", "options", "sampling"),
    [
        ({}, {"top_p": 0.9}, Sampling(1.0, 0, 0.9)),
        ({}, {"min_p": 0.1}, Sampling(1.0, 0, 1.0, 0.1)),
        ({"temperature": 0.7}, {"top_k": 5}, Sampling(0.7, 5)),
        ({}, {"top_k": 5, "min_p": 0.1, "temperature": 0}, Sampling(0.0, 5)),
        ({"top_p": 0.9}, {}, Sampling(0.0, 0, 0.9)),
        ({}, {"top_p": 1, "top_k": -1, "min_p": 0}, Sampling()),
        ({"do_sample": True, "min_p": 0.2}, {}, Sampling(1.0, 50, 1.0, 0.2)),
        ({"do_sample": True, "min_p": 0.2}, {"min_p": 0, "top_k": 0}, Sampling(1.0)),
    ],
)
def test_a_request_samples_if_the_checkpoint_does_or_the_caller_limits_the_candidates(
    keys, options, sampling
):
    assert request(keys, **options).sampling == (sampling,)


@pytest.mark.parametrize(
    "keys",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"penalty_alpha": 0.6},
        {"sequence_bias": [[[7], -1.0]]},
        {"forced_eos_token_id": 0},
        {"guidance_scale": 1.5},
        {"typical_p": 0.9, "do_sample": True},
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name_with_a_way_out(keys):
    with pytest.raises(omnihal.CheckpointError, match=rf"has {next(iter(keys))} = .* remove that key"):
        processor(keys)


def test_a_key_that_only_acts_on_sampling_is_refused_only_there():
    keys = {"typical_p": 0.9, "num_beams": 1, "length_penalty": 2.0, "no_repeat_ngram_size": 0}
    assert request(keys).sampling == (Sampling(),)
    with pytest.raises(omnihal.InvalidRequest, match=r"typical_p .* set temperature to 0"):
        request(keys, temperature=1)


@pytest.mark.parametrize("keys", [{"bad_words_ids": [7]}, {"stop_strings": [""]}, {"min_p": 2}], ids=str)
def test_a_malformed_value_is_named(keys):
    with pytest.raises(omnihal.CheckpointError, match=f"generation_config.json has {next(iter(keys))}"):
        processor(keys)
