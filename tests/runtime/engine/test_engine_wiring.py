"""Settings reach the kernels, and the engine orders its launches as a listener needs."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from omnihal.models.protocols.speech import Clone
from omnihal.models.qwen3_tts.codec import CodecDecoder
from omnihal.platforms import Kernel, open_platform
from omnihal.platforms.ops.attention import PAGED_ATTENTION
from omnihal.runtime.engine import loop, open_requests, stages
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.messages import Sampling
from omnihal.runtime.stages.codec.steps import CodecSteps
from tests.engines import drive, record_schedules

pytestmark = pytest.mark.heavy
CPU = {"device": "cpu"}


def test_top_k_and_top_p_reach_the_sampler(target):
    with drive("tiny-text", target) as driver:
        options = [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}, {}]
        requests = [
            driver.request([1], **{"max_tokens": 6, "temperature": 5, "seed": 0, **o}) for o in options
        ]
        greedy, top_k, top_p, free = (output.ids.tolist() for output in driver.run(*requests))
    assert greedy == top_k == top_p != free


def test_each_of_a_models_samplers_has_its_own_settings(target):
    with drive("tiny-speech", target) as driver:
        base = replace(driver.request("Hi", max_frames=1, seed=0), decode=False)
        greedy, mixed = driver.run(*(replace(base, sampling=(Sampling(), Sampling(t))) for t in (0, 50)))
    assert greedy.ids[0, 0] == mixed.ids[0, 0] and (greedy.ids != mixed.ids).sum() > 10


def test_a_kernel_gets_its_call_before_each_replay_with_the_new_lengths(target, monkeypatch):
    platform, seen = open_platform(**target), []
    if not platform.info.graphs:
        pytest.skip("the platform has no graphs")
    kernel = Kernel(
        "planner",
        PAGED_ATTENTION.reference,
        before_replay=lambda q, cache, batch: seen.append(list(batch.host_lengths)),
    )
    monkeypatch.setattr(type(platform), "kernels", lambda self, op: [kernel] * (op == "paged_attention"))
    with drive("tiny-text", target) as driver:
        request = driver.request([1, 2, 3], max_tokens=3)
        driver.run(request)
        seen.clear()
        driver.run(request)
    assert seen == [[3], [3], [4], [4], [5], [5]]  # Two layers.


@pytest.fixture
def slow_clock(monkeypatch):
    clock = itertools.count().__next__
    for module in (loop, open_requests):
        monkeypatch.setattr(module, "monotonic", clock)


def test_the_first_frame_is_voiced_before_the_second_is_launched(monkeypatch):
    monkeypatch.setattr(StagingBuffers, "has_completed", lambda self: False)  # A device that is always busy.
    order, launch = record_schedules(monkeypatch), CodecSteps.launch
    monkeypatch.setattr(CodecSteps, "launch", lambda *given: (order.append("codec"), launch(*given))[1])
    with drive("tiny-speech", CPU) as driver:
        driver.run(driver.request("Hi", True, max_frames=2))
    assert order[1:3] == ["codec", ([0], {})]


def test_streams_that_began_apart_share_the_codecs_launches(monkeypatch):
    sizes, launch = [], CodecSteps.launch
    monkeypatch.setattr(CodecSteps, "launch", lambda *given: (sizes.append(len(given[3])), launch(*given))[1])
    with drive("tiny-speech", CPU) as driver:
        for id in range(8):
            driver.engine.submit(id, driver.request("Hi", max_frames=40, ignore_eos=True))
            driver.engine.step()
        driver.drain()
    assert sum(sizes) == 8 * 5 and sizes[:8] == [4] * 8


def test_a_cloned_voice_is_primed_once_for_each_salt_and_sounds_the_same(target, monkeypatch):
    frames, launch = [], CodecSteps.launch
    monkeypatch.setattr(CodecSteps, "launch", lambda *given: (frames.append(given[2]), launch(*given))[1])
    monkeypatch.setattr(stages, "CACHED_PRIMERS", 2)
    with drive("tiny-cloning", target, max_batch=1) as driver:
        shape = driver.pipeline.generator.shape
        numbers = np.random.default_rng(0)
        clone = Clone(
            numbers.standard_normal(shape.hidden, np.float32), numbers.integers(8, size=(19, 16)), "a"
        )
        request = driver.processor.request(
            "Hi", {"max_frames": 8, "seed": 0, "ignore_eos": True}, 512, False, clone
        )
        primed, signals = [], []
        for salt in (b"a", b"a", b"b", b"a", b"c", b"a", b"b"):
            frames.clear()
            signals.append(driver.run(replace(request, cache_salt=salt))[0].signal)
            primed.append(sum(frames) - 8)
    assert primed == [19, 0, 19, 0, 19, 0, 19]
    assert all(np.array_equal(signal, signals[0]) for signal in signals) and signals[0].any()


def test_a_whole_clip_does_not_wait_for_the_end_of_streams_that_are_always_dry(slow_clock):
    with drive("tiny-speech", CPU) as driver:
        driver.engine.submit(0, driver.request("Hi", True, max_frames=20, ignore_eos=True))
        while not driver.engine.step():
            pass
        driver.engine.submit(1, driver.request("Hi", max_frames=3, ignore_eos=True))
        ended = []
        while not ended:
            ended = [reply.id for reply in driver.engine.step() if reply.finish_reason]
    assert ended == [1]


def test_an_op_that_the_device_lacks_is_named_with_a_way_out(monkeypatch):
    def lacking(*arguments):
        raise NotImplementedError("Could not run 'aten::erf' with this backend. This could be because...")

    monkeypatch.setattr(CodecDecoder, "decode", lacking)
    with drive("tiny-speech", CPU) as driver:
        (failure,) = driver.run(driver.request("Hi", max_frames=1))
    assert str(failure.error).endswith(
        "'aten::erf' with this backend; omnihal check shows what this device lacks"
    )


def test_a_prompt_is_not_admitted_only_to_be_preempted():
    with drive("tiny-text", CPU, kv_tokens=32) as driver:
        driver.run(*(driver.request([id] * 16, max_tokens=8) for id in (1, 2)))
        stats = driver.engine.stats()
    assert stats.preemptions == 0


def test_audio_that_is_not_finite_fails_its_request(monkeypatch):
    decode = CodecDecoder.decode
    monkeypatch.setattr(CodecDecoder, "decode", lambda *given: [part * torch.nan for part in decode(*given)])
    with drive("tiny-speech", CPU) as driver:
        (failure,) = driver.run(driver.request("Hi", True, max_frames=4))
        driver.assert_idle()
    assert "samples that are NaN" in str(failure.error)
