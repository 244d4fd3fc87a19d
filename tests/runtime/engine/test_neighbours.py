"""A request is touched by no neighbour: in its batch, before it in its slot, or in another model."""

import random
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import omnihal
from omnihal.runtime.execution.graph_registry import GraphRegistry
from tests.engines import drive

SMALL = {"max_batch": 1, "max_context": 32}


def tokens(outputs):
    return [output.ids[:, 0].tolist() for output in outputs]


@pytest.mark.heavy
def test_replay_equals_eager_at_each_batch_size_and_one_past_the_largest(target):
    def requests(driver):
        options = {"max_tokens": 4, "ignore_eos": True, "temperature": 0.02, "repetition_penalty": 9}
        return [driver.request([n + 1] * (3 * n + 1), seed=n, **options) for n in range(6)]

    with drive("tiny-text", {"device": "cpu"}, graphs=False) as driver:
        alone = tokens(driver.run(request)[0] for request in requests(driver))
    with drive("tiny-text", target, max_batch=5, max_context=32) as driver:
        if not driver.engine.graphs.enabled:
            pytest.skip("the platform has no graphs")
        for size in range(1, 7):
            assert tokens(driver.run(*requests(driver)[:size])) == alone[:size]
        assert driver.engine.stats().eager_decode_steps == 0


def test_a_slot_forgets_the_tokens_that_it_penalised_for_the_request_before():
    with drive("tiny-text", {"device": "cpu"}, max_batch=1) as driver:
        request = driver.request([1, 2, 3], max_tokens=8, repetition_penalty=9)
        first, second = tokens(driver.run(request, request))
    assert first == second


@pytest.mark.heavy
def test_another_model_replays_and_waits_in_the_middle_of_a_capture(target, monkeypatch):
    def write():
        return other.generate([4, 5], max_tokens=3).token_ids

    def capture_with_company(self, name, work):
        capture(self, name, lambda: (written.append(pool.submit(write).result(60)), work())[1])

    capture, written = GraphRegistry.capture, []
    with (
        omnihal.load("tiny-text", **target, **SMALL, random_weights=True, dtype="float32") as other,
        drive("tiny-text", target, **SMALL) as driver,
        ThreadPoolExecutor(1) as pool,
    ):
        if not driver.engine.graphs.enabled:
            pytest.skip("the platform has no graphs")
        expected = write()
        monkeypatch.setattr(GraphRegistry, "capture", capture_with_company)
        (output,) = driver.run(driver.request([4, 5], max_tokens=3))
        assert getattr(output, "error", None) is None
        assert tokens([output]) == [expected] and driver.engine.stats().eager_decode_steps == 0
    assert len(written) >= 4 and all(ids == expected for ids in written)


def test_a_tiny_temperature_is_greedy_in_float16():
    with drive("tiny-text", {"device": "cpu"}, dtype="float16", **SMALL) as driver:
        greedy, *cold = (
            tokens(driver.run(driver.request([1, 2, 3], max_tokens=8, temperature=temperature, seed=1)))
            for temperature in (0, 1e-9, 1e-300)
        )
    assert cold == [greedy, greedy]


def entries(thing, seen):
    """How many items the runtime's containers hold, from `thing` down."""
    if id(thing) in seen:
        return 0
    seen[id(thing)] = thing
    if isinstance(thing, dict | list | set | deque):
        items = list(thing.values() if isinstance(thing, dict) else thing)
        return len(items) + sum(entries(item, seen) for item in items)
    ours = type(thing).__module__.startswith("omnihal.runtime") and hasattr(thing, "__dict__")
    return sum(entries(value, seen) for value in vars(thing).values()) if ours else 0


def test_five_hundred_hang_ups_leave_nothing_on_the_host():
    choices = random.Random(0)
    with drive("tiny-speech", {"device": "cpu"}, max_batch=2, max_context=64, prefix_cache=False) as driver:
        engine, request = driver.engine, driver.request("Hi.", True, max_frames=20, ignore_eos=True)
        engine.warm_up()
        held = []
        for first in range(0, 504, 4):
            ids = range(first, first + 4)
            for id in ids:
                engine.submit(id, replace(request, streamed=choices.random() < 0.5))
            for _ in range(choices.randrange(12) if first else 12):
                engine.step()
            for id in ids:
                engine.cancel(id)
            assert len(engine.settle()) == 0
            driver.assert_idle()
            held.append(entries(engine, {}))
    assert max(held[len(held) // 2 :]) <= max(held[: len(held) // 2])
