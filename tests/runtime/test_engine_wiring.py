"""Settings reach the kernels, and the engine orders its launches as a listener needs."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from omnihal.models.qwen3_tts.codec import CodecDecoder
from omnihal.platforms import Kernel, open_platform
from omnihal.platforms.ops.attention import PAGED_ATTENTION
from omnihal.runtime import engine
from omnihal.runtime.messages import Sampling
from omnihal.runtime.snapshot_ring import Lease
from tests.engines import drive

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
def launches(monkeypatch):
    """Each launch's stage method and requests, on a device that is always busy."""
    log, launch = [], engine.Engine._launch

    def logged(self, offer):
        log.append((offer.launch.func.__name__, *offer.ids))
        return launch(self, offer)

    monkeypatch.setattr(engine.Engine, "_launch", logged)
    monkeypatch.setattr(Lease, "has_landed", lambda self: False)
    return log


@pytest.fixture
def slow_clock(monkeypatch):
    monkeypatch.setattr(engine, "monotonic", itertools.count().__next__)


def test_the_first_frame_is_voiced_before_the_second_is_launched(launches):
    with drive("tiny-speech", CPU) as driver:
        driver.run(driver.request("Hi", True, max_frames=2))
    assert [name for name, *_ in launches[:3]] == ["_prefill", "_launch", "_decode"]


def test_a_stream_that_runs_dry_gets_steps_between_a_long_prompts_chunks(launches, slow_clock):
    with drive("tiny-text", CPU, prefill_chunk=16) as driver:
        driver.engine.submit(0, driver.request([1], True, max_tokens=40))
        while not driver.engine.step():
            pass
        driver.engine.submit(1, driver.request([2] * 64, max_tokens=1))
        driver.drain()
        assert not driver.engine._urgency._dry_at
    chunks = [index for index, entry in enumerate(launches) if entry == ("_prefill", 1)]
    assert len(chunks) == 4 and min(np.diff(chunks)) > 1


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


def test_the_later_parts_of_a_stream_go_ahead_of_newcomers(launches):
    with drive("tiny-text", CPU, max_batch=1) as driver:
        newcomer = driver.request([1], max_tokens=1)
        later_part = replace(newcomer, continues=True)
        driver.run(newcomer, later_part, newcomer, later_part)
    assert [id for _, id in launches] == [1, 3, 0, 2]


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
