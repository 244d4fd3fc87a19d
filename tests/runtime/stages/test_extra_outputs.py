"""Logprobs, hidden states and masked samples give their plain twins' results, and cost others nothing."""

import copy
import pickle
import random
import threading
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest
import torch

from omnihal import NonFiniteLogits
from omnihal.models.text.decoder import TextDecoder
from omnihal.runtime.errors import EngineError
from omnihal.runtime.execution.graph_registry import GraphRegistry
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.layers.sampler import Sampler
from omnihal.runtime.messages import Failure
from omnihal.runtime.stages.autoregressive import extra_output_steps, grammars
from omnihal.runtime.stages.autoregressive import steps as generator_steps
from omnihal.runtime.stages.autoregressive.buckets import Buckets
from omnihal.runtime.stages.autoregressive.masked_sampling import MaskedSampling
from tests.engines import drive

pytestmark = pytest.mark.heavy
PLAIN = {"graphs": False, "overlap": False, "prefix_cache": False, "kernels": "reference"}
EVERYTHING = {"logprobs": 3, "prompt_logprobs": 2, "hidden_states": True}


class Cycle:
    """Stands in for llguidance, which a device's machine may lack. Each id is 1 more than the last, mod 5."""

    exhausted = False

    def __init__(self, grammar):
        self.fragile = False
        self.advance(-1)
        self.fragile = grammar == "fragile"

    def advance(self, id):
        if self.fragile:
            raise EngineError("too complex")
        allowed = np.arange(32 * grammars.mask_words(512)) % 5 == (id + 1) % 5
        self.mask = np.packbits(allowed, bitorder="little").view(np.int32)


@pytest.fixture(scope="module", autouse=True)
def stand_ins():
    def compile(self, grammar, stop_ids):
        future = Future()
        future.set_result(Cycle(grammar))
        return future

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grammars.Grammars, "compile", compile)
        patch.setattr(extra_output_steps, "BLOCK", 16)  # So that short prompts take several.
        yield


@pytest.fixture
def busy_device(monkeypatch):
    monkeypatch.setattr(StagingBuffers, "has_completed", lambda self: False)


def mixed_requests(driver):
    """They share a prefix, and each asks for something else."""
    prefix = random.Random(0).choices(range(512), k=18)
    asked = [
        {},
        {"logprobs": 20, "logprob_token_ids": [511, 0]},
        {"prompt_logprobs": 1, "logprob_token_ids": [7]},
        {},
        EVERYTHING,
    ]
    requests = [
        driver.request(
            prefix + random.Random(seed).choices(range(512), k=5 + 2 * seed),
            streamed=seed % 2 == 0,
            max_tokens=12 + seed,
            temperature=0.2 * (seed % 2),
            repetition_penalty=1.5,
            seed=seed,
            **options,
        )
        for seed, options in enumerate(asked)
    ]
    return [*requests[:3], *(replace(request, grammar="cycle") for request in requests[3:])]


def assert_same(outputs, expected):
    for output, twin in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(output.ids, twin.ids)
        for ours, theirs in (
            (output.extras, twin.extras),
            (output.prompt_extras, twin.prompt_extras),
        ):
            assert [part is None for part in vars(ours).values()] == [
                p is None for p in vars(theirs).values()
            ]
            if theirs.hidden_states is not None:
                np.testing.assert_allclose(ours.hidden_states, theirs.hidden_states, atol=1e-4)
            np.testing.assert_equal(ours.routed_experts, theirs.routed_experts)
            np.testing.assert_equal(ours.kept_tokens, theirs.kept_tokens)
            for one, other in zip(ours.logprobs or (), theirs.logprobs or (), strict=True):
                assert (one.token_id, one.logprob) == (other.token_id, pytest.approx(other.logprob, abs=1e-4))
                assert one.top == pytest.approx(other.top, abs=1e-4)
                assert one.named == pytest.approx(other.named, abs=1e-4)


@pytest.fixture(scope="module")
def alone():
    with drive("tiny-text", {"device": "cpu"}, **PLAIN) as driver:
        return [driver.run(request)[0] for request in mixed_requests(driver)]


@pytest.fixture(scope="module")
def shared(target):
    with drive("tiny-text", target) as driver:
        yield driver


def test_each_request_gets_what_it_asked_for_and_no_more(alone):
    def sizes(extras):
        return [None if part is None else len(part) for part in (extras.logprobs, extras.hidden_states)]

    assert [sizes(output.prompt_extras) + sizes(output.extras) for output in alone] == [
        [None, None, None, None],
        [None, None, 13, None],
        [26, None, None, None],
        [None, None, None, None],
        [30, 30, 16, 16],
    ]
    first = alone[1].extras.logprobs[0]
    assert (len(first.top), list(first.named)) == (20, [511, 0])
    assert list(first.top.values()) == sorted(first.top.values(), reverse=True)
    assert [(output.ids[:, 0] % 5).tolist() for output in alone[3:]] == [
        [0, 1, 2, 3, 4] * 3,
        [0, 1, 2, 3, 4] * 3 + [0],
    ]


@pytest.mark.parametrize(
    "settings",
    [{}, {"graphs": False}, {"overlap": False}, {"prefix_cache": False}, {"prefill_chunk": 9}],
    ids=str,
)
def test_a_batch_equals_plain_runs_alone(target, alone, busy_device, settings):
    with drive("tiny-text", target, **settings) as driver:
        assert_same(driver.run(*mixed_requests(driver)), alone)
        reused = 2 * 16 * settings.get("prefix_cache", True)  # Not by those that need their prompt's outputs.
        assert driver.engine.stats().cached_tokens == reused
        driver.assert_idle()


def test_a_batch_that_runs_as_several_groups_equals_plain_runs(target, alone, monkeypatch):
    monkeypatch.setattr(Buckets, "decode_groups", lambda _, batch: [s for s in (batch[2:], batch[:2]) if s])
    with drive("tiny-text", target, kernels="reference") as driver:
        assert_same(driver.run(*mixed_requests(driver)), alone)


@pytest.mark.parametrize(("prefix_cache", "pages"), [(True, 12), (False, 14)])
def test_preemption_loses_and_repeats_nothing(target, alone, busy_device, prefix_cache, pages):
    """All five are admitted, and the youngest, which asks for everything, gives way."""
    with drive("tiny-text", target, kv_tokens=16 * pages, prefix_cache=prefix_cache) as driver:
        assert_same(driver.run(*mixed_requests(driver)), alone)
        assert driver.engine.stats().preemptions > 0
        driver.assert_idle()


def test_a_preemption_at_any_step_of_a_prompt_loses_and_repeats_nothing(target, alone):
    with drive("tiny-text", target, prefill_chunk=9, overlap=False) as driver:
        engine, scheduler = driver.engine, driver.engine.loop.stages.generator.scheduler
        request = replace(mixed_requests(driver)[4], streamed=False)
        for launches in range(1, 6):
            engine.submit(0, request)
            engine.step()  # It takes the grammar.
            for _ in range(launches):
                engine.step()
                engine.settle()
            scheduler.preempt(*scheduler.running)
            assert_same(driver.drain().values(), alone[4:])


def test_a_prompts_extra_outputs_equal_those_of_the_same_tokens_as_they_were_sampled(shared):
    (sampled,) = shared.run(shared.request([5], max_tokens=20, temperature=1, seed=0, **EVERYTHING))
    (read,) = shared.run(
        shared.request([5, *sampled.ids[:, 0].tolist()], max_tokens=1, **EVERYTHING | {"prompt_logprobs": 3})
    )
    assert sampled.prompt_extras.logprobs == []
    assert_same([replace(sampled, extras=read.prompt_extras)], [sampled])


def test_a_masked_sample_is_penalised_for_the_tokens_that_it_gave_and_no_others(target, monkeypatch):
    tables, start = [], Sampler.__init__
    monkeypatch.setattr(Sampler, "__init__", lambda *given: (tables.append(given[3]), start(*given))[1])
    asked = {"max_tokens": 12, "logprobs": 1, "repetition_penalty": 2.0}
    with drive("tiny-text", target) as driver:
        (output,) = driver.run(replace(driver.request([1, 2], **asked), grammar="cycle"))
        seen = tables[-1].cpu()[1:]
    assert {1, 2, *output.ids[:, 0].tolist()} in [set(row.nonzero()[:, 0].tolist()) for row in seen]
    assert any(entry.token_id not in entry.top for entry in output.extras.logprobs)  # The mask did bite.


def test_the_forward_pass_is_launched_before_the_token_that_its_mask_needs_is_read(
    shared, busy_device, monkeypatch
):
    order = []
    for owner, name in (
        (generator_steps.AutoregressiveSteps, "launch"),
        (Cycle, "advance"),
        (MaskedSampling, "sample"),
    ):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, n=name, r=real: (order.append(n), r(*given))[1])
    shared.run(replace(shared.request([1], max_tokens=3), grammar="cycle"))
    assert order == ["advance", "launch", "sample", *["launch", "advance", "sample"] * 2, "advance"]


def test_a_cancel_or_an_inspection_at_any_step_leaves_the_neighbour_alone(shared, alone, busy_device):
    engine, requests = (
        shared.engine,
        [replace(r, max_outputs=3, streamed=False) for r in mixed_requests(shared)],
    )
    for steps in range(12):
        engine.submit(3, requests[3])
        engine.submit(4, requests[4])
        early = [reply for _ in range(steps) for reply in engine.step()]
        engine.cancel(4)
        early += engine.settle() if steps % 2 else []
        replies = {reply.id: reply for reply in early} | shared.drain()
        np.testing.assert_array_equal(replies[3].ids, alone[3].ids[:3])
        shared.assert_idle()


def test_a_matcher_that_fails_fails_only_its_request(shared, alone, busy_device):
    requests = mixed_requests(shared)
    failure, *others = shared.run(replace(requests[4], grammar="fragile"), requests[0], requests[3])
    assert "cannot follow its constraint: too complex" in str(failure.error)
    assert_same(others, [alone[0], alone[3]])
    shared.assert_idle()


def test_a_masked_sample_that_raises_gives_everything_back(shared, busy_device, monkeypatch):
    sample, calls = MaskedSampling.sample, iter(range(9))
    monkeypatch.setattr(MaskedSampling, "sample", lambda *given: 1 / (2 - next(calls)) and sample(*given))
    assert "ZeroDivisionError" in str(shared.run(mixed_requests(shared)[4])[0].error)
    shared.assert_idle()


def test_others_run_while_a_grammar_compiles(shared, monkeypatch):
    slow = Future()
    monkeypatch.setattr(grammars.Grammars, "compile", lambda *given: slow)
    plain = shared.request([1], max_tokens=2)
    shared.engine.submit(0, replace(plain, grammar="cycle"))
    shared.engine.submit(1, plain)
    assert [reply.id for _ in range(9) for reply in shared.engine.step()] == [1]
    assert shared.engine.busy and shared.engine.stats().waiting == 1
    threading.Timer(0.01, slow.set_result, [Cycle("")]).start()
    assert (shared.drain()[0].ids[:, 0] % 5).tolist() == [0, 1]


def test_non_finite_logits_in_a_prompt_or_under_a_mask_fail_only_that_request(target, alone, monkeypatch):
    forward = TextDecoder.forward

    def overflow_at_position_2(self, x, positions, caches, batch, rows=None):
        """After attention, so that it spreads to no row."""
        hidden = forward(self, x, positions, caches, batch).masked_fill(positions == 2, torch.nan)
        return hidden if rows is None else hidden.index_select(0, rows)

    monkeypatch.setattr(TextDecoder, "forward", overflow_at_position_2)
    with drive("tiny-text", target, prefill_chunk=16) as driver:
        requests = mixed_requests(driver)
        masked = [replace(driver.request([1] * size, logprobs=1), grammar="cycle") for size in (1, 3)]
        *failures, one, other = driver.run(requests[2], *masked, requests[1], requests[3])
        driver.assert_idle()
    assert_same([one, other], [alone[1], alone[3]])
    for failure in failures:
        assert isinstance(failure, Failure)
        error = copy.copy(pickle.loads(pickle.dumps(failure.error)))
        assert (type(error), error.count, str(error)) == (NonFiniteLogits, 512, str(failure.error))


def test_a_request_that_asks_for_nothing_runs_only_the_main_steps(shared, monkeypatch):
    request, names, sealed = shared.request([1, 2, 3], max_tokens=3), [], []
    shared.run(request)
    run, seal = GraphRegistry.run, StagingBuffers.seal
    monkeypatch.setattr(GraphRegistry, "run", lambda *given: (names.append(given[1]), run(*given))[1])
    monkeypatch.setattr(
        StagingBuffers, "seal", lambda *given: (sealed.append(len(given[1])), seal(*given))[1]
    )
    assert shared.run(request)[0].finish_reason == "length"
    assert [name.split(" of ")[0] for name in names] == ["prefill", "the sampling", "decode", "decode"]
    assert sealed == [1, 1, 1]


@pytest.mark.parametrize("graphs", [True, False])
def test_after_warm_up_no_request_of_any_kind_captures_or_chooses_a_kernel(target, monkeypatch, graphs):
    with drive("tiny-text", target, graphs=graphs, max_batch=3, max_context=64, prefill_chunk=32) as driver:
        driver.engine.warm_up()
        settled = driver.engine.kernels()
        monkeypatch.setattr(GraphRegistry, "capture", lambda *_: pytest.fail("a request captured a graph"))
        requests = [driver.request([1] * size, max_tokens=4 + size % 3, **EVERYTHING) for size in (2, 7, 42)]
        outputs = driver.run(*(replace(request, grammar="cycle") for request in requests))
        assert [len(output.ids) for output in outputs] == [6, 5, 4]
        assert driver.engine.kernels() == settled


def test_a_long_prompts_logits_exist_a_block_at_a_time(monkeypatch):
    logits, rows = TextDecoder.logits, []
    monkeypatch.setattr(TextDecoder, "logits", lambda *given: (rows.append(len(given[1])), logits(*given))[1])
    with drive("tiny-text", {"device": "cpu"}, graphs=False) as driver:
        driver.run(driver.request([1] * 200, max_tokens=1, prompt_logprobs=0))
    assert (max(rows), sum(rows)) == (16, 200)
