"""`host_kv_tokens`: pages that leave the device come back, and give the tokens of a plain run."""

import numpy as np
import pytest
import torch

import omnihal
from omnihal.platforms import Platform
from omnihal.runtime.execution import pinned_memory
from omnihal.runtime.execution.pinned_memory import PinnedMemory
from omnihal.runtime.kv.page_copier import PageCopier
from tests.engines import drive, forbid_waits_in_launches
from tests.ranks import forked_ranks
from tests.runtime.stages import test_source

CPU = {"device": "cpu", "simulate": False}
FIRST, SECOND = list(range(50)), list(range(100, 160))
"""The second takes every page of a pool of 64 tokens."""
SMALL = {"kv_tokens": 64, "host_kv_tokens": 256, "max_batch": 2}
GREEDY = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "logprobs": 0}


def reply(driver, prompt, **options):
    return driver.run(driver.request(prompt, **GREEDY | options))[0]


def assert_same(output, plain):
    assert output.ids.tolist() == plain.ids.tolist()
    scores = ([each.logprob for each in one.extras.logprobs] for one in (output, plain))
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize("precision", [{}, {"dtype": "float16", "kv_dtype": "fp8"}], ids=["float32", "fp8"])
def test_an_evicted_prefix_comes_back_with_no_wait_in_a_launch(target, monkeypatch, precision):
    with drive("tiny-text", target, **SMALL, **precision) as driver:
        plain = reply(driver, FIRST)
        cached = reply(driver, FIRST)
        reply(driver, SECOND)
        if driver.engine.ready.platform.simulated:
            forbid_waits_in_launches(monkeypatch)
        restored = reply(driver, FIRST)
        assert_same(restored, cached if precision else plain)
        assert restored.cached_tokens == driver.engine.stats().restored_tokens == 48
        driver.assert_idle()


def test_a_salt_isolates_the_host_tier_too_which_lasts_through_a_sleep():
    with drive("tiny-text", CPU, **SMALL) as driver:
        plain = reply(driver, FIRST, cache_salt="a")
        reply(driver, SECOND)
        assert reply(driver, FIRST, cache_salt="b").cached_tokens == 0
        driver.engine.sleep(2)
        driver.engine.wake()
        assert_same(restored := reply(driver, FIRST, cache_salt="a"), plain)
        assert restored.cached_tokens == 48


def test_decoding_saves_pages_ahead_and_several_to_a_copy(monkeypatch):
    copies, download = [], PageCopier.download
    monkeypatch.setattr(PageCopier, "download", lambda *a: copies.append(len(a[2])) or download(*a))
    with drive("tiny-text", CPU, kv_tokens=512, host_kv_tokens=1024) as driver:
        plain = reply(driver, long := list(range(500)))
        reply(driver, [7], max_tokens=100)
        assert set(copies) == {2}
        assert_same(reply(driver, long), plain)
        assert driver.engine.stats().restored_tokens == 96


def test_a_preempted_request_comes_back_with_no_prefix_cache_and_shares_nothing():
    with drive("tiny-text", CPU, **SMALL, prefix_cache=False) as driver:
        requests = [driver.request(prompt[:10], **GREEDY | {"max_tokens": 50}) for prompt in (FIRST, SECOND)]
        alone = [driver.run(request)[0] for request in requests]
        for output, plain in zip(driver.run(*requests), alone, strict=True):
            assert_same(output, plain)
        assert driver.engine.stats().restored_tokens == 32
        assert reply(driver, SECOND[:10] + alone[1].ids[:, 0].tolist()).cached_tokens == 0


def test_a_preempted_recording_comes_back_beside_its_own_source():
    requests = [test_source.request(seed, 17, 60) for seed in (0, 1)]
    with drive(
        "tiny-whisper", CPU, kv_tokens=2 * test_source.SOURCE_TOKENS + 80, host_kv_tokens=96
    ) as driver:
        alone = [driver.run(request)[0].ids for request in requests]
        test_source.assert_same(driver.run(*requests), alone)
        assert driver.engine.stats().cached_tokens


def test_preempted_speech_comes_back():
    with drive("tiny-speech", CPU, **SMALL | {"kv_tokens": 80}) as driver:
        requests = [driver.request(text, max_frames=56, ignore_eos=True, seed=1) for text in ("Hi.", "Oh.")]
        alone = driver.run(requests[1])[0]
        together = driver.run(*requests)[1]
        assert together.ids.tolist() == alone.ids.tolist() and driver.engine.stats().restored_tokens
        np.testing.assert_allclose(together.signal, alone.signal, atol=1e-4)


@pytest.mark.parametrize(("copy", "restored"), [("download", 0), ("upload", 16)])
def test_pages_whose_copy_fails_halfway_are_computed(monkeypatch, copy, restored):
    real, calls = getattr(PageCopier, copy), []

    def fail_second(self, staging, pages, pinned):
        calls.append(pages)
        real(self, staging, pages, [torch.full_like(each, 255) for each in pinned] if calls[1:] else pinned)
        if calls[1:]:
            raise RuntimeError("the copy broke")

    with drive("tiny-text", CPU, **SMALL, strict=False) as driver:
        plain = reply(driver, FIRST)
        monkeypatch.setattr(PageCopier, copy, fail_second)
        reply(driver, SECOND)
        assert_same(reply(driver, FIRST), plain)
        stats = driver.engine.stats()
        assert stats.restored_tokens == restored and "the copy broke" in stats.fallbacks[0]
        driver.assert_idle()


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tensor_parallel", "pipeline_parallel"])
def test_each_rank_keeps_its_own_part(split):
    settings = {"random_weights": True, "dtype": "float32", "strict": True, split: 2}
    with forked_ranks(), omnihal.load("tiny-text", **CPU, **SMALL, **settings) as model:
        plain, _, restored = (model.generate(prompt, **GREEDY) for prompt in (FIRST, SECOND, FIRST))
        assert (restored.token_ids, restored.cached_tokens) == (plain.token_ids, 48)
        assert restored.logprobs[0].logprob == pytest.approx(plain.logprobs[0].logprob, abs=1e-4)


def test_a_tier_that_the_host_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr("omnihal.runtime.engine.loaded_model.host_memory", lambda: (1 << 20, 1 << 20))
    with pytest.raises(omnihal.InvalidRequest, match="has 1 MiB for it; lower host_kv_tokens"):
        omnihal.load("tiny-text", **CPU, random_weights=True, host_kv_tokens=2**31 - 1)


def test_pinned_memory_comes_in_powers_of_two_and_is_allocated_once(monkeypatch):
    monkeypatch.setattr(pinned_memory, "BLOCK_BYTES", 1024)
    memory, sizes = PinnedMemory(Platform()), [300] * 4
    assert memory.lacks(sizes) == 1024 + 512
    for number, piece in enumerate(memory.pieces(sizes)):
        piece.fill_(number)
    assert memory.lacks(sizes) == 0
    assert [piece.tolist() for piece in memory.pieces(sizes)] == [[number] * 300 for number in range(4)]
