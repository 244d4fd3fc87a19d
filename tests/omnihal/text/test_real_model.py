"""SmolLM2's logprobs and hidden states equal transformers', and its constrained replies are valid."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import omnihal
from omnihal.models.families import open_processor
from omnihal.runtime.loading.checkpoint import Checkpoint
from tests.text_cases import smollm_folder

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def model():
    with omnihal.load(
        smollm_folder(), device="cpu", dtype="float32", max_context=256, prefill_chunk=24
    ) as model:
        yield model


@pytest.mark.slow
def test_logprobs_and_hidden_states_match_transformers(model):
    from transformers import AutoModelForCausalLM

    asked = {"logprobs": 5, "prompt_logprobs": 5, "logprob_token_ids": [0, 49_151], "hidden_states": True}
    sampled = {"temperature": 1.5, "repetition_penalty": 1.3, "seed": 0}
    replies = [
        model.generate("Où est la bibliothèque ? 🙂", max_tokens=5, **asked, **sampled),
        model.generate("Name a colour.", max_tokens=3, regex="[0-9]+", **asked),  # Its prefix is cached.
    ]
    oracle = AutoModelForCausalLM.from_pretrained(smollm_folder(), dtype=torch.float32).requires_grad_(False)
    for reply in replies:
        first, *entries = reply.prompt_logprobs + reply.logprobs
        assert first is None and len(entries) == reply.prompt_tokens + len(reply.token_ids) - 1
        ids = [oracle.config.bos_token_id, *(entry.token_id for entry in entries)]  # The template starts so.
        expected = oracle(torch.tensor([ids[:-1]]), output_hidden_states=True)
        np.testing.assert_allclose(reply.hidden_states, expected.hidden_states[-1][0], atol=1e-3)
        for entry, row in zip(entries, expected.logits[0].log_softmax(-1), strict=True):
            assert list(entry.top.values()) == pytest.approx(row.topk(5).values.tolist(), abs=5e-4)
            every = {entry.token_id: entry.logprob, **entry.top, **entry.named}
            assert list(every.values()) == pytest.approx(row[list(every)].tolist(), abs=5e-4)
            assert list(entry.named) == [0, 49_151]


def test_a_reply_ends_at_the_token_that_only_the_tokenizer_names(tmp_path):
    for file in smollm_folder().glob("*.json"):
        changes = {"eos_token_id": 0} if file.name in ("config.json", "generation_config.json") else {}
        (tmp_path / file.name).write_text(json.dumps(json.loads(file.read_bytes()) | changes))
    processor = open_processor(Checkpoint.find(tmp_path), False)
    stop_ids = processor.request("Hi", {}, 100, False).stop_ids
    assert set(map(processor.token_bytes, stop_ids)) == {b"<|endoftext|>", b"<|im_end|>"}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


SCHEMAS = [
    record(name={"type": "string", "maxLength": 16}, age={"type": "integer", "minimum": 1, "maximum": 120}),
    {"type": "array", "items": {"enum": ["red", "grün", "蓝", None]}, "minItems": 2, "maxItems": 3},
    record(on={"$ref": "#/$defs/day"}) | {"$defs": {"day": {"type": "string", "format": "date"}}},
    {"anyOf": [record(zip={"type": "string", "pattern": "^[A-Z][0-9]{2}$"}), record(no={"const": True})]},
]


@pytest.mark.slow
def test_every_constrained_reply_validates(model):
    import jsonschema

    def check(schema, sampling):
        reply = model.generate("Answer in JSON.", json_schema=schema, max_tokens=80, **sampling)
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker())

    samplings = [{"temperature": heat, "seed": seed} for seed, heat in enumerate((0, 0.8, 2))]
    with ThreadPoolExecutor(12) as pool:
        for done in [pool.submit(check, *case) for case in itertools.product(SCHEMAS, samplings)]:
            done.result()
