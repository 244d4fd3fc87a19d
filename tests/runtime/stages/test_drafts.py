"""With drafts, good or bad, every request gives what it gives without them."""

import random
from dataclasses import replace

import pytest
import torch

from omnihal import NonFiniteLogits
from omnihal.runtime.execution.graph_registry import GraphRegistry
from omnihal.runtime.messages import Output
from omnihal.runtime.stages.drafts.lookup import Lookup
from tests.engines import drive, forbid_waits_in_launches
from tests.runtime.stages.test_extra_outputs import PLAIN, assert_same, busy_device, stand_ins  # noqa: F401

pytestmark = pytest.mark.heavy
CPU = {"device": "cpu"}
SMALL = {"max_batch": 4, "max_context": 64, "prefill_chunk": 16}
SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
KINDS = [
    {},
    SAMPLED,
    SAMPLED | {"repetition_penalty": 1.4},
    {"frequency_penalty": -0.3, "presence_penalty": 0.5, "logit_bias": {3: 2.0}},
    SAMPLED | {"logprobs": 2, "hidden_states": True, "kept_tokens": True, "min_p": 0.2},
    SAMPLED | {"min_tokens": 9, "stop_token_ids": list(range(0, 512, 7))},
    SAMPLED | {"max_tokens": 100},  # The context ends it.
]


def every_kind(driver, **options):
    requests = [
        driver.request(
            random.Random(seed).choices(range(512), k=1 + 6 * seed),
            **{"max_tokens": 20, "seed": seed} | kind | options,
        )
        for seed, kind in enumerate(KINDS)
    ]
    return [*requests, replace(requests[1], grammar="cycle")]


def plain_run(model, **options):
    with drive(model, CPU, **PLAIN, **SMALL) as driver:
        requests = every_kind(driver, **options)
        return requests, [driver.run(request)[0] for request in requests]


@pytest.fixture(scope="module")
def plain():
    return plain_run("tiny-text")


def guess_from(monkeypatch, requests, outputs, spoil):
    """N-gram lookup then knows each reply, and `spoil` changes each id of its guesses."""
    pairs = zip(requests, outputs, strict=True)
    replies = {id(request): each.ids[:, 0].tolist() for request, each in pairs if isinstance(each, Output)}

    def guess(self, sequence):
        return [spoil(id) for id in replies.get(id(sequence.request), [0] * 99)[len(sequence.outputs) :]]

    monkeypatch.setattr(Lookup, "guess", guess)
    monkeypatch.setattr(Lookup, "chances", lambda self, sequence, most: [0.95] * most)


def sometimes_wrong():
    dice = random.Random(0)
    return lambda id: id if dice.random() < 0.75 else (id + 5) % 512


@pytest.mark.usefixtures("busy_device")
def test_partly_right_drafts_change_nothing_and_no_launch_waits(target, plain, monkeypatch):
    requests, expected = plain
    guess_from(monkeypatch, requests, expected, sometimes_wrong())
    with drive("tiny-text", target, draft="ngram", draft_tokens=3, kv_tokens=80, **SMALL) as driver:
        assert_same(driver.run(*requests), expected)
        if target["simulate"]:  # The first run chose the kernels.
            forbid_waits_in_launches(monkeypatch)
            guess_from(monkeypatch, requests, expected, sometimes_wrong())
            assert_same(driver.run(*requests[2:5]), expected[2:5])
        stats = driver.engine.stats()
        assert 30 < stats.accepted_tokens < stats.drafted_tokens
        assert stats.preemptions
        assert not (driver.engine.graphs.enabled and stats.eager_decode_steps)
        driver.assert_idle()


def test_right_drafts_are_all_accepted_for_every_kind_of_request(plain, monkeypatch):
    requests, expected = plain
    guess_from(monkeypatch, requests, expected, lambda id: id)
    with drive("tiny-text", CPU, draft="ngram", **SMALL) as driver:
        for request, twin in zip(requests, expected, strict=True):
            before = driver.engine.stats()
            assert_same(driver.run(request), [twin])
            stats = driver.engine.stats()
            assert stats.accepted_tokens == stats.drafted_tokens
            assert stats.accepted_tokens - before.accepted_tokens >= (len(twin.ids) - 2) * 3 // 4
            assert stats.generated_tokens - before.generated_tokens == len(twin.ids)


def test_a_mixture_of_experts_reports_the_routes_of_accepted_drafts(monkeypatch):
    requests, expected = plain_run("tiny-moe", routed_experts=True)
    guess_from(monkeypatch, requests, expected, sometimes_wrong())
    with drive("tiny-moe", CPU, draft="ngram", **SMALL) as driver:
        assert_same(driver.run(*requests), expected)
        assert driver.engine.stats().accepted_tokens > 30


def test_a_reply_s_cached_pages_hold_no_rejected_draft(plain, monkeypatch):
    requests, expected = plain
    with drive("tiny-text", CPU, **PLAIN, **SMALL) as driver:
        history = [*requests[6].prompt.inputs[:, 0].tolist(), *expected[6].ids[:12, 0].tolist()]
        follow_up = driver.request(history, max_tokens=1, logprobs=3)
        answer = driver.run(follow_up)
    for length in range(9, 14):  # Around the end of a page.
        cut = replace(requests[6], stop_ids=frozenset(expected[6].ids[length].tolist()))
        guess_from(monkeypatch, [cut], expected[6:7], lambda id: (id + 1) % 512)
        with drive("tiny-text", CPU, draft="ngram", **SMALL) as driver:
            (reply,) = driver.run(cut)
            assert_same(outputs := driver.run(follow_up), answer)
            assert outputs[0].cached_tokens == (48 if len(reply.ids) >= 12 else 32)


def test_a_draft_that_gives_nan_fails_no_request(plain, monkeypatch):
    (request, *_), (twin, *_) = plain
    poison = min(set(range(512)) - {*request.prompt.inputs.ravel(), *twin.ids.ravel()})
    guess_from(monkeypatch, [request], [twin], lambda id: poison)
    with drive("tiny-text", CPU, draft="ngram", kernels="reference", **SMALL) as driver:
        embedding = driver.pipeline.generator.embedding.weight
        embedding[poison] = torch.nan
        assert_same(driver.run(request), [twin])
        assert driver.engine.stats().drafted_tokens
        embedding[twin.ids[3, 0]] = torch.nan
        assert isinstance(driver.run(request)[0].error, NonFiniteLogits)


def test_a_model_drafts_its_own_samples_without_a_miss_and_captures_nothing_once_warm(
    target, plain, monkeypatch
):
    requests, expected = ([each[index] for index in (0, 1, 6)] for each in plain)
    sizes = SMALL | {"max_batch": 2, "draft_tokens": 3}
    with drive("tiny-text", target, draft="tiny-text", **sizes) as driver:
        driver.engine.warm_up()
        choices = len(driver.engine.model.ops.selector.choices)
        monkeypatch.setattr(GraphRegistry, "capture", lambda self, name, work: pytest.fail(name))
        if target["simulate"]:
            forbid_waits_in_launches(monkeypatch)
        assert_same(driver.run(*requests), expected)
        assert_same(driver.run(requests[2]), expected[2:])  # Its prefix is cached for both models.
        stats = driver.engine.stats()
        assert stats.accepted_tokens == stats.drafted_tokens > 50
        assert len(driver.engine.model.ops.selector.choices) == choices


def test_a_draft_model_sleeps_and_wakes_with_its_model(plain):
    requests, expected = plain
    with drive("tiny-text", CPU, draft="tiny-text", **SMALL) as driver:
        for level in (1, 2):
            accepted = driver.engine.stats().accepted_tokens
            driver.engine.sleep(level)
            driver.engine.wake()
            assert_same(driver.run(requests[1]), expected[1:2])
            assert driver.engine.stats().accepted_tokens > accepted


@pytest.mark.parametrize("draft", ["ngram", "tiny-moe"])
def test_it_backs_off_where_few_drafts_are_right(draft):
    with drive("tiny-text", CPU, draft=draft) as driver:
        request = driver.request(
            list(range(8)) * 4, max_tokens=300, temperature=0.02, seed=0, presence_penalty=2
        )
        driver.run(request)
        assert driver.engine.stats().drafted_tokens < 30


def test_it_backs_off_in_a_large_batch():
    with drive("tiny-text", CPU, draft="ngram", max_batch=16) as driver:
        request = driver.request([7] * 12, max_tokens=20, logit_bias={7: 100})
        driver.run(*[request] * 16)
        assert driver.engine.stats().drafted_tokens == 0
        driver.run(request)
        assert driver.engine.stats().accepted_tokens >= 15
