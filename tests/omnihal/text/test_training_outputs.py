"""`routed_experts` and `kept_tokens`, against transformers, in Python and over HTTP."""

import json
import random

import numpy as np
import pytest
import torch

import omnihal
from omnihal.runtime.stages.autoregressive import extra_output_steps
from tests.text_cases import save_random

pytestmark = pytest.mark.heavy
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
PROMPT = random.Random(0).choices(range(6, 203), k=37)
SAMPLED = {"temperature": 0.8, "top_k": 9, "top_p": 0.8, "seed": 1, "max_tokens": 14, "ignore_eos": True}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return folder, save_random(folder, "qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1], **EXPERTS)


@pytest.fixture(scope="module")
def model(checkpoint, target):
    sizes = {"max_batch": 2, "kv_tokens": 96, "prefill_chunk": 16}
    with omnihal.load(checkpoint[0], **target, dtype="float32", strict=True, **sizes) as model:
        yield model


def routes_of(oracle, ids):
    routers = oracle(torch.tensor([ids]), output_router_logits=True).router_logits
    return torch.stack([logits.topk(2).indices for logits in routers], 1).numpy()


def test_every_token_has_its_experts_after_a_cached_prefix_and_a_preemption(checkpoint, model):
    model.generate(PROMPT, max_tokens=1)
    prompts = [PROMPT, PROMPT[:20]]
    replies = model.generate_many(prompts, routed_experts=True, max_tokens=36, ignore_eos=True)
    assert model.stats().preemptions
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = routes_of(checkpoint[1], prompt + reply.token_ids[:-1])
        np.testing.assert_array_equal(reply.routed_experts, expected)
        assert reply.hidden_states is reply.kept_tokens is None


def test_a_model_that_transformers_runs_has_its_experts_too(tmp_path):
    oracle = save_random(tmp_path, "mixtral", num_local_experts=4)
    with omnihal.load(tmp_path, device="cpu", dtype="float32") as model:
        reply = model.generate(PROMPT, routed_experts=True, max_tokens=3, ignore_eos=True)
    np.testing.assert_array_equal(reply.routed_experts, routes_of(oracle, PROMPT + reply.token_ids[:-1]))


def test_kept_tokens_are_what_the_penalty_top_k_and_top_p_leave(checkpoint, model):
    import transformers

    options = SAMPLED | {"repetition_penalty": 1.3}
    reply = model.generate(PROMPT, kept_tokens=True, **options)
    assert reply.token_ids == model.generate(PROMPT, **options).token_ids
    steps = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.8),
            transformers.TopKLogitsWarper(9),
            transformers.TopPLogitsWarper(0.8),
        ]
    )
    ids = torch.tensor([PROMPT + reply.token_ids])
    logits = checkpoint[1](ids).logits
    assert len(reply.kept_tokens) == len(reply.token_ids)
    for end, kept in enumerate(reply.kept_tokens, len(PROMPT)):
        assert kept.tolist() == steps(ids[:, :end], logits[:, end - 1])[0].isfinite().nonzero()[:, 0].tolist()


def test_a_greedy_reply_keeps_only_its_own_tokens(model):
    reply = model.generate(PROMPT, kept_tokens=True, temperature=0, max_tokens=3)
    assert [kept.tolist() for kept in reply.kept_tokens] == [[id] for id in reply.token_ids]


def test_too_many_kept_tokens_fail_the_request(monkeypatch):
    monkeypatch.setattr(extra_output_steps, "KEPT_AT_FIRST", 1024)
    monkeypatch.setattr(extra_output_steps, "KEPT_PER_TOKEN", 100)
    with omnihal.load("tiny-text", device="cpu", random_weights=True, worker="thread") as model:
        options = {"kept_tokens": True, "temperature": 1, "top_k": 0, "ignore_eos": True}
        assert model.generate([1], max_tokens=2, **options).kept_tokens[1].tolist() == list(range(512))
        with pytest.raises(omnihal.InvalidRequest, match="over 1324 ids; set top_k to 100 or less"):
            model.generate([1], max_tokens=3, **options)
        assert len(model.generate([1], max_tokens=20, **options | {"top_k": 100}).kept_tokens) == 20
        with pytest.raises(omnihal.InvalidRequest, match="this model has none"):
            model.generate([1], routed_experts=True)


@pytest.mark.slow
def test_both_come_over_http_whole_and_in_a_stream():
    pytest.importorskip("fastapi")
    from tests.servers import serve

    asked = SAMPLED | {"routed_experts": True, "kept_tokens": True}
    with omnihal.load("tiny-moe", device="cpu", dtype="float32", random_weights=True) as model:
        reply = model.generate("Hello", **asked)
    expected = {
        "routed_experts": reply.routed_experts.tolist(),
        "kept_tokens": [k.tolist() for k in reply.kept_tokens],
    }
    flags = ("--random-weights", "--dtype", "float32", "--max-batch", 1, "--max-context", 64)
    with serve("tiny-moe", *flags, "--chat-template", "{{ messages[0].content }}") as server:
        chat = {"messages": [{"role": "user", "content": "Hello"}]}
        for route, body in (("completions", {"prompt": "Hello"}), ("chat/completions", chat)):
            (whole,) = server.http.post(f"/v1/{route}", json=body | asked).json()["choices"]
            lines = server.http.post(f"/v1/{route}", json=body | asked | {"stream": True}).text.splitlines()
            pieces = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
            for name, value in expected.items():
                assert whole[name] == [row for piece in pieces for row in piece.get(name, ())] == value
