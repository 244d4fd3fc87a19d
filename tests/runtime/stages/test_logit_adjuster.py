"""`logit_bias` and the presence and frequency penalties, against sampling that is worked out on the host."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from omnihal.platforms.ops.sampling import Draw, sample
from omnihal.runtime.execution.graph_registry import GraphRegistry
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.stages.autoregressive.sequence import SequenceState
from omnihal.runtime.stages.autoregressive.steps import AutoregressiveSteps
from tests.engines import drive, forbid_waits_in_launches

pytestmark = pytest.mark.heavy
PLAIN = {"graphs": False, "overlap": False, "prefix_cache": False, "kernels": "reference"}
PREFIX = random.Random(0).choices(range(512), k=18)
FAVOURED = {PREFIX[0]: 9.0, 7: 9.5, 8: 8.5, 511: 9.25}
"""These ids recur, so the penalties decide between them. One is in the prompt, which they do not count."""
CALLS = [
    {"logit_bias": FAVOURED, "frequency_penalty": 0.3},
    {"logit_bias": FAVOURED, "presence_penalty": 1.5, "temperature": 0.8, "top_k": 20},
    {},
    {"logit_bias": FAVOURED, "presence_penalty": -0.5, "frequency_penalty": 1, "repetition_penalty": 1.2},
    {"presence_penalty": -2},
    {"logit_bias": FAVOURED, "frequency_penalty": 0.5, "temperature": 1, "min_p": 0.4},
    {"logit_bias": dict.fromkeys(range(3, 512), -100), "temperature": 1},
]
LENGTH = 16


def requests(driver):
    return [
        driver.request([*PREFIX, seed], max_tokens=LENGTH, seed=seed, **call)
        for seed, call in enumerate(CALLS)
    ]


def by_hand(driver, request, call):
    """Takes only the logits from the engine, as the hidden state of each longer prompt."""
    prompt, outputs, settings = request.prompt.inputs[:, 0].tolist(), [], request.sampling[0]
    head, factor = driver.pipeline.generator.head.logits, call.get("repetition_penalty", 1)
    for step in range(LENGTH):
        (run,) = driver.run(driver.request(prompt + outputs, max_tokens=1, hidden_states=True))
        scores = head(torch.from_numpy(run.extras.hidden_states), None)[0].clone()
        for id, bias in call.get("logit_bias", {}).items():
            scores[id] += bias
        for id in set(prompt + outputs):
            scores[id] = scores[id] / factor if scores[id] > 0 else scores[id] * factor
        for id, count in Counter(outputs).items():
            scores[id] -= call.get("presence_penalty", 0) + count * call.get("frequency_penalty", 0)
        if settings.min_p:
            scores[(scores - scores.max()).exp() < settings.min_p] = -1e9
        row = (settings.temperature, settings.top_k, 1.0, SequenceState(0, request, 99).seed, step, 0)
        outputs.append(sample(scores[None], Draw(*(torch.tensor([x]) for x in row)), 0, None, None).item())
    return outputs


@pytest.fixture(scope="module")
def expected():
    with drive("tiny-text", {"device": "cpu"}, **PLAIN) as driver:
        return [by_hand(driver, *each) for each in zip(requests(driver), CALLS, strict=True)]


@pytest.fixture(scope="module")
def driver(target):
    with drive("tiny-text", target, max_batch=6, kv_tokens=128, max_context=64, prefill_chunk=24) as driver:
        driver.engine.warm_up()
        yield driver


@pytest.fixture(autouse=True)
def busy_device(monkeypatch):
    monkeypatch.setattr(StagingBuffers, "has_completed", lambda self: False)


def ids(outputs):
    return [output.ids[:, 0].tolist() for output in outputs]


def test_they_hold_through_packing_preemption_and_reused_slots_with_no_capture(driver, expected, monkeypatch):
    monkeypatch.setattr(GraphRegistry, "capture", lambda *_: pytest.fail("a request captured a graph"))
    if driver.engine.ready.platform.simulated:
        forbid_waits_in_launches(monkeypatch)
    assert ids(driver.run(*requests(driver))) == expected
    assert ids(driver.run(*requests(driver)[::-1])) == expected[::-1]
    stats = driver.engine.stats()
    assert stats.preemptions > 0 and stats.cached_tokens > 0 and stats.fallbacks == ()
    assert len({tuple(each) for each in expected}) == len(CALLS) and set(expected[-1]) == {0, 1, 2}


def test_a_step_is_sealed_before_the_one_before_it_is_read(driver, monkeypatch):
    order = []
    for owner, name in (AutoregressiveSteps, "finish"), (StagingBuffers, "collect"):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, n=name, r=real: (order.append(n), r(*given))[1])
    driver.run(driver.request([1], max_tokens=4, **CALLS[5]))
    assert order == ["finish", *["finish", "collect"] * 3, "collect"]


def test_zeros_replay_no_more_graphs_than_a_plain_request(driver):
    def replays(**options):
        before = driver.engine.stats().graph_replays
        driver.run(driver.request([1], max_tokens=4, **options))
        return driver.engine.stats().graph_replays - before

    assert replays(presence_penalty=0, frequency_penalty=0.0, logit_bias={5: 0}) == replays()
    assert replays(presence_penalty=1) == replays() + 4 * driver.engine.ready.platform.graphs


def test_a_bias_yields_to_a_ban_and_leaves_the_logprobs_alone(driver):
    plain = driver.request([1], max_tokens=1, logprobs=3)
    biased = driver.request([1], max_tokens=3, logprobs=3, logit_bias={5: 100, 6: 50})
    free, forced, banned = driver.run(plain, biased, replace(biased, banned_first=frozenset([5])))
    assert ids([forced, banned]) == [[5, 5, 5], [6, 5, 5]]
    assert forced.extras.logprobs[0].top == pytest.approx(free.extras.logprobs[0].top, abs=1e-4)


def test_a_small_difference_counts_beside_a_large_16_bit_logit(target):
    with drive("tiny-text", target, dtype="bfloat16", max_batch=1) as driver:
        (free,) = driver.run(driver.request([1], max_tokens=1, logprobs=2))
        (best, high), (second, low) = free.extras.logprobs[0].top.items()
        biases = [{best: 90, second: 90 + high - low + nudge} for nudge in (-0.01, 0.01)]
        outputs = driver.run(*(driver.request([1], max_tokens=1, logit_bias=bias) for bias in biases))
    assert ids(outputs) == [[best], [second]]
