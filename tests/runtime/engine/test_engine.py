"""Each fast path gives its plain twin's tokens, and a failure stays with its own request."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from omnihal.models.text.decoder import TextDecoder
from omnihal.platforms import Accelerator, accelerator
from omnihal.platforms.errors import FallbackRefused
from omnihal.platforms.ops.attention import ATTENTION
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.execution.graph_registry import GraphRegistry
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.execution.step import StepRunner
from omnihal.runtime.messages import Failure
from omnihal.runtime.stages.autoregressive.steps import AutoregressiveSteps
from tests.engines import drive, forbid_waits_in_launches

pytestmark = pytest.mark.heavy
PLAIN = {"graphs": False, "overlap": False, "prefix_cache": False, "kernels": "reference"}


def mixed_requests(driver):
    """Greedy and sampled, with a shared prefix, lengths across context buckets, and early stops."""
    prefix = random.Random(0).choices(range(512), k=35)
    requests = [
        driver.request(
            prefix + random.Random(seed).choices(range(512), k=1 + 6 * seed),
            streamed=seed == 1,
            max_tokens=24 + seed,
            temperature=0.1 * (seed % 3),
            top_k=20 * (seed % 2),
            top_p=0.9,
            repetition_penalty=1 + 0.3 * (seed % 2),
            seed=seed,
        )
        for seed in range(5)
    ]
    return [*requests[:3], replace(requests[3], stop_ids=frozenset(range(0, 512, 9))), requests[4]]


def tokens(outputs):
    return [output.ids[:, 0].tolist() for output in outputs]


@pytest.fixture(scope="module")
def alone():
    with drive("tiny-text", {"device": "cpu"}, **PLAIN) as driver:
        outputs = [driver.run(request)[0] for request in mixed_requests(driver)]
    assert [output.finish_reason for output in outputs] == ["length"] * 3 + ["stop", "length"]
    return tokens(outputs)


@pytest.mark.parametrize(
    "settings",
    [{}, *({name: value} for name, value in PLAIN.items()), {"max_batch": 3}, {"prefill_chunk": 5}],
    ids=str,
)
def test_a_batch_equals_plain_runs_alone(target, alone, settings):
    with drive("tiny-text", target, **settings) as driver:
        assert tokens(driver.run(*mixed_requests(driver))) == alone
        assert driver.engine.stats().cached_tokens == (4 * 32 if settings.get("prefix_cache", True) else 0)
        driver.assert_idle()


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_preemption_changes_no_token(target, alone, prefix_cache):
    with drive("tiny-text", target, kv_tokens=128, prefix_cache=prefix_cache) as driver:
        assert tokens(driver.run(*mixed_requests(driver))) == alone
        assert driver.engine.stats().preemptions > 0
        driver.assert_idle()


def test_a_seed_reaches_every_sampler_of_a_frame(target):
    with drive("tiny-speech", target) as driver:
        first, other = (
            replace(driver.request("Hi.", max_frames=3, ignore_eos=True, seed=seed), decode=False)
            for seed in (1, 2)
        )
        (single,), (_, batched, different) = driver.run(first), driver.run(other, first, other)
    np.testing.assert_array_equal(single.ids, batched.ids)
    assert (single.ids != different.ids).any(axis=0).all()


def test_a_follow_up_reuses_the_pages_of_the_reply(target):
    with drive("tiny-text", target) as driver:
        (reply,) = tokens(driver.run(driver.request([1, 2, 3], max_tokens=40)))
        assert tokens(driver.run(driver.request([1, 2, 3, *reply[:34]], max_tokens=6))) == [reply[34:]]
        assert driver.engine.stats().cached_tokens == 32


def test_the_context_ends_a_request_as_length(target):
    with drive("tiny-text", target, max_context=20) as driver:
        (output,) = driver.run(driver.request(list(range(15))))
    assert (len(output.ids), output.finish_reason) == (5, "length")


@pytest.mark.parametrize("model", ["tiny-text", "tiny-speech"])
def test_a_cancel_at_any_step_gives_everything_back(target, model):
    limit = {"max_tokens" if model == "tiny-text" else "max_frames": 3}
    with drive(model, target, max_batch=2, prefill_chunk=16) as driver:
        request = driver.request("Good morning to you.", True, temperature=0, ignore_eos=True, **limit)
        (expected,) = driver.run(request)
        for steps in range(0, 18, 2):
            for id in (1, 2, 3):
                driver.engine.submit(id, replace(request, streamed=id != 1))
            for _ in range(steps):
                driver.engine.step()
            for id in (1, 2, 3):
                driver.engine.cancel(id)
            assert driver.drain() == {}
            driver.assert_idle()
        np.testing.assert_array_equal(driver.run(request)[0].ids, expected.ids)


def test_nan_logits_fail_their_own_request_and_no_other(target):
    with drive("tiny-text", target) as driver:
        good = driver.request([1, 2, 3], max_tokens=20)
        expected = tokens(driver.run(good))
        unused = next(id for id in range(4, 512) if id not in expected[0])
        driver.pipeline.generator.embedding.weight[unused].fill_(torch.nan)
        bad, beside = driver.run(driver.request([unused] * 20, max_tokens=5), good)
        assert isinstance(bad, Failure) and "512 logits that are NaN" in str(bad.error)
        assert tokens([beside, *driver.run(good)]) == expected * 2
        driver.assert_idle()


def test_a_launch_that_raises_fails_its_requests_and_the_engine_goes_on(target, monkeypatch):
    with drive("tiny-text", target) as driver:
        request = driver.request([1, 2, 3], max_tokens=5)
        expected = tokens(driver.run(request))
        with monkeypatch.context() as patch:
            patch.setattr(
                AutoregressiveSteps,
                "finish",
                lambda *_: (_ for _ in ()).throw(torch.OutOfMemoryError("full")),
            )
            assert str(driver.run(request)[0].error).startswith("OutOfMemoryError: full; ask for less")
        assert tokens(driver.run(request)) == expected
        driver.assert_idle()


def test_a_decode_steps_cost_follows_the_length_and_not_max_context(target, monkeypatch):
    run, widths = OpTable.run, []

    def spy(self, op, *arguments):
        if op is ATTENTION:
            widths.append(arguments[1].shape[1])
        return run(self, op, *arguments)

    monkeypatch.setattr(OpTable, "run", spy)
    with drive("tiny-text", target, kernels="reference", max_context=32_768) as driver:
        for length in (20, 300):
            widths.clear()
            driver.run(driver.request(list(range(length)), max_tokens=4))
            assert length < max(widths) <= max(64, 2 * length)


def needs_graphs(driver):
    if not driver.engine.graphs.enabled:
        pytest.skip("the platform has no graphs")


@pytest.fixture
def uncapturable_pairs(monkeypatch):
    choose = TextDecoder.choose

    def choose_with_a_host_read(self, hidden, sampler):
        if len(hidden) == 2:
            hidden.sum().item()
        return choose(self, hidden, sampler)

    monkeypatch.setattr(TextDecoder, "choose", choose_with_a_host_read)


def test_a_failed_capture_runs_that_graph_alone_eagerly_and_says_so(
    target, alone, uncapturable_pairs, caplog
):
    with drive("tiny-text", target, strict=False) as driver:
        needs_graphs(driver)
        requests = mixed_requests(driver)
        assert tokens(driver.run(*requests[:2])) == alone[:2]
        stats = driver.engine.stats()
        assert stats.eager_decode_steps > 0
        assert all(
            re.match("the graph for (decode|the sampling) of 2[ :]", fallback) for fallback in stats.fallbacks
        )
        assert caplog.text.count("falling back") == len(stats.fallbacks) > 0
        assert tokens(driver.run(requests[2])) == [alone[2]]
        assert driver.engine.stats().eager_decode_steps == stats.eager_decode_steps


def test_a_failed_capture_is_an_error_when_strict(target, uncapturable_pairs):
    with drive("tiny-text", target) as driver:
        needs_graphs(driver)
        failure, _ = driver.run(*mixed_requests(driver)[:2])
        assert isinstance(failure.error, FallbackRefused)
        driver.assert_idle()


def test_after_warm_up_no_request_captures_or_chooses_a_kernel(target, monkeypatch):
    with drive("tiny-speech", target, max_batch=2, max_context=64, prefill_chunk=16) as driver:
        driver.engine.warm_up()
        settled = driver.engine.kernels()
        monkeypatch.setattr(GraphRegistry, "capture", lambda *_: pytest.fail("a request captured a graph"))
        outputs = driver.run(
            *(driver.request("Hi" * n, True, max_frames=2 * n, ignore_eos=True) for n in (1, 4))
        )
        assert [len(output.ids) for output in outputs] == [2, 8]
        assert driver.engine.kernels() == settled


def test_the_next_step_is_launched_before_the_last_is_read_and_a_launch_never_waits(target, monkeypatch):
    with drive("tiny-text", target) as driver:
        needs_graphs(driver)
        if "events" in driver.engine.ready.platform.defaults:
            pytest.skip("a launch on this device ends before it returns")
        request = driver.request([1, 2, 3], max_tokens=4)
        driver.run(request)
        order = []

        def log(owner, name, entry):
            method = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *arguments: (order.append(entry), method(*arguments))[1])

        log(AutoregressiveSteps, "launch", "launch")
        log(StagingBuffers, "collect", "collect")
        log(accelerator._Event, "synchronize", "wait")
        log(Accelerator, "synchronize", "wait")
        monkeypatch.setattr(accelerator._Event, "query", lambda self: False)  # A device that is always busy.
        driver.run(request)
        assert order == ["launch", *["launch", "collect", "wait"] * 3, "collect", "wait"]


def test_an_eager_launch_never_waits_either(target, monkeypatch):
    with drive("tiny-speech", target, graphs=False, max_batch=2, prefill_chunk=32) as driver:
        if not driver.engine.ready.platform.simulated:
            pytest.skip("only the simulator sees every wait")
        if "streams" in driver.engine.ready.platform.defaults:
            pytest.skip("copies block on this device")
        requests = [driver.request(text, True, max_frames=2, ignore_eos=True) for text in ("Hi", "Ho")]
        driver.engine.warm_up()  # Choosing a kernel does wait.
        forbid_waits_in_launches(monkeypatch)
        assert [output.finish_reason for output in driver.run(*requests)] == ["length"] * 2


def test_a_request_that_overflows_leaves_no_page_for_those_that_share_its_prefix(target):
    with drive("tiny-text", target) as driver:
        driver.pipeline.generator.embedding.weight[7].fill_(torch.inf)
        bad, *others = (driver.request([*range(100, 140), last], max_tokens=1) for last in (7, 8, 9))
        outputs = driver.run(bad, *others) + driver.run(*others)
        assert [isinstance(output, Failure) for output in outputs] == [True, False, False, False, False]


def test_short_requests_do_not_pay_for_a_long_one_beside_them(target, monkeypatch):
    with drive("tiny-text", target, kernels="reference") as driver:
        requests = [driver.request([n] * length, max_tokens=3) for n, length in enumerate([1000] + [4] * 7)]
        expected = [tokens(driver.run(request))[0] for request in requests]
        steps, run = [], StepRunner.run
        monkeypatch.setattr(StepRunner, "run", lambda *given: (steps.append(given[2:]), run(*given))[1])
        assert tokens(driver.run(*requests)) == expected
    assert sorted({len(items) for step, items in steps if step.name.startswith("decode")}) == [1, 7]
