"""Sleep and wake, for every kind of model."""

import math
import shutil
import threading
import traceback
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

import omnihal
from omnihal.platforms import Platform
from omnihal.runtime.engine.stages import Stages
from omnihal.runtime.execution.graph_registry import GraphRegistry
from omnihal.runtime.execution.host_copy import HostCopy
from omnihal.runtime.execution.pinned_memory import PinnedMemory
from omnihal.runtime.stages.autoregressive.steps import AutoregressiveSteps
from tests.engines import drive
from tests.image_cases import CASES, SMALL, TINY, assert_golden, settings_of

pytestmark = pytest.mark.heavy

SAMPLED = {"seed": 3, "temperature": 0.9, "ignore_eos": True}
CALLS = {
    "tiny-text": lambda model: model.generate(
        "A long enough prompt to fill a page.", max_tokens=4, **SAMPLED
    ),
    "tiny-speech": lambda model: model.speak("Hi.", max_frames=2, **SAMPLED),
}
TINY_LIMITS = {"random_weights": True, "max_batch": 2, "max_context": 64}


@pytest.mark.parametrize("name", CALLS)
def test_output_after_waking_is_the_output_before(target, name):
    with omnihal.load(name, **target, **TINY_LIMITS, dtype="float32", strict=True) as model:
        before = CALLS[name](model)
        for levels in ([1, 1], [1, 2, 1]):
            for level in levels:
                model.sleep(level)
            with pytest.raises(omnihal.Asleep, match="wake it first"):
                CALLS[name](model)
            assert model.asleep and model.stats().running == 0
            model.wake()
            model.wake()
            np.testing.assert_equal(vars(CALLS[name](model)), vars(before))


@pytest.mark.parametrize("level", [1, 2])
def test_the_adapter_is_there_after_waking(target, level):
    case = CASES["t2i_lora_8step"]
    with omnihal.load(TINY, **target, **settings_of(case), dtype="float32", strict=True) as model:
        assert_golden(model, case)
        model.sleep(level)
        model.wake()
        assert_golden(model, case)


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_returns_all_device_memory(target, level):
    if not target["simulate"] and target["device"] != "sim":
        pytest.skip("only the simulator counts every byte")
    with drive("tiny-text", target) as probe:
        memory = probe.engine.model.platform.memory
    free = memory().free
    with drive(TINY, target, **SMALL) as driver:
        driver.run(driver.drawing("A fox.", size=(32, 32), steps=2), driver.request("Hi", max_tokens=3))
        assert memory().free < free
        driver.engine.sleep(level)
        assert memory().free >= free


def test_a_warm_model_wakes_warm(target, monkeypatch):
    with drive("tiny-text", target, max_batch=1, max_context=16) as driver:
        driver.engine.warm_up()
        driver.engine.sleep(1)
        driver.engine.wake()
        monkeypatch.setattr(GraphRegistry, "capture", lambda *_: pytest.fail("a request captured a graph"))
        assert len(driver.run(driver.request("Hi", max_tokens=3))[0].ids) == 3


def test_level_1_needs_no_files_and_level_2_refuses_other_ones(tmp_path):
    folder, case = shutil.copytree(TINY, tmp_path / "model"), CASES["t2t"]
    with omnihal.load(folder, device="cpu", **SMALL) as model:
        model.sleep(1)
        folder.rename(tmp_path / "away")
        model.wake()
        assert_golden(model, case)
        model.sleep(2)
        with pytest.raises(omnihal.CheckpointError):
            model.wake()
        shutil.copytree(TINY, folder, copy_function=shutil.copyfile)
        with pytest.raises(omnihal.CheckpointError, match="have changed since the load"):
            model.wake()
        assert model.asleep
        shutil.rmtree(folder)
        (tmp_path / "away").rename(folder)
        model.wake()
        assert_golden(model, case)


def out_of_memory(*arguments):
    raise torch.OutOfMemoryError("no memory is left")


def test_a_failed_sleep_leaves_it_awake_and_a_failed_wake_asleep(monkeypatch):
    with omnihal.load("tiny-text", device="cpu", **TINY_LIMITS) as model:
        before = CALLS["tiny-text"](model)
        with monkeypatch.context() as patch, pytest.raises(omnihal.Error, match="no memory is left"):
            patch.setattr(HostCopy, "__init__", out_of_memory)
            model.sleep(1)
        assert CALLS["tiny-text"](model) == before
        model.sleep(1)
        with monkeypatch.context() as patch, pytest.raises(omnihal.Error, match="no memory is left"):
            patch.setattr(Stages, "__init__", out_of_memory)
            model.wake()
        assert model.asleep
        model.wake()
        assert CALLS["tiny-text"](model) == before
        with pytest.raises(omnihal.InvalidRequest, match="level must be"):
            model.sleep(3)


def test_a_device_that_is_lost_during_the_sleep_stops_the_worker_at_the_wake(monkeypatch):
    def lost(*arguments):
        raise RuntimeError("the device is gone")

    with omnihal.load("tiny-text", device="cpu", **TINY_LIMITS) as model:
        model.sleep(1)
        monkeypatch.setattr(HostCopy, "restore", lost)
        monkeypatch.setattr(Platform, "synchronize", lost)
        for call in (model.wake, lambda: model.generate("Hi")):
            with pytest.raises(omnihal.Error, match="the device is gone"):
                call()


def test_level_1_is_refused_where_the_weights_would_not_fit_on_the_host(target, monkeypatch):
    monkeypatch.setattr("omnihal.runtime.engine.loaded_model.host_memory", lambda: (0, 0))
    with drive("tiny-text", target, max_batch=1, max_context=16) as driver:
        if "memory" in driver.engine.ready.platform.defaults:
            assert driver.engine.sleep(1) == []
            return
        with pytest.raises(omnihal.Error, match="on the host, which has 0 MiB for them; sleep at level 2"):
            driver.engine.sleep(1)
        assert len(driver.run(driver.request("Hi", max_tokens=1))[0].ids) == 1


@pytest.mark.parametrize("how", ["sleep", "close"])
def test_an_error_that_the_caller_keeps_holds_no_memory(how, monkeypatch):
    pools = []

    def fail(self, staging, schedule):
        pools.append(weakref.ref(self.caches[0].keys))
        out_of_memory()

    monkeypatch.setattr(AutoregressiveSteps, "launch", fail)
    with omnihal.load("tiny-text", device="cpu", **TINY_LIMITS) as model:
        with pytest.raises(omnihal.Error, match="no memory is left") as saved:
            model.generate("Hi")
        getattr(model, how)()
        assert pools[0]() is None
    assert "in out_of_memory" in "".join(traceback.format_exception(saved.value))


def test_an_accepted_request_ends_first():
    with omnihal.load("tiny-text", device="cpu", **TINY_LIMITS) as model:
        stream = model.stream_text("Hi", max_tokens=50, ignore_eos=True)
        first = next(stream)
        model.sleep(2)
        assert len([first, *stream]) == 50


def test_speech_that_awaits_live_text_does_not_keep_the_model_awake():
    ended = threading.Event()

    def pieces():
        yield "The ferry leaves at nine, and "
        ended.wait()

    with omnihal.load("tiny-speech", device="cpu", random_weights=True, max_context=512) as model:
        stream = model.stream_speech(pieces(), ignore_eos=True, max_frames=300)
        next(stream)
        model.sleep(1)
        with pytest.raises(omnihal.Asleep):
            list(stream)
        ended.set()


def test_a_request_that_waits_behind_a_paused_one_ends_before_the_sleep(monkeypatch):
    with drive("tiny-speech", {"device": "cpu"}, max_batch=1, max_context=64) as driver:
        engine, request = driver.engine, driver.request("Hi.", max_frames=3, ignore_eos=True)
        monkeypatch.setattr("omnihal.runtime.engine.loop.PAUSE_SECONDS", math.inf)
        engine.submit(0, replace(request, streamed_text=request.streamed_text[:0], live=True))
        engine.submit(1, request)
        assert driver.drain() == {} and not engine.drained
        monkeypatch.setattr("omnihal.runtime.engine.loop.PAUSE_SECONDS", 0)
        engine.step()
        assert len(driver.drain()[1].ids) == 3 and engine.drained
        assert [(failure.id, type(failure.error)) for failure in engine.sleep(2)] == [(0, omnihal.Asleep)]


def test_tensors_that_share_memory_do_so_again(platform):
    whole = torch.arange(12, device=platform.device).view(3, 4)
    restored = HostCopy({"whole": whole, "column": whole[1:, 2]}, PinnedMemory(platform), (), 128).restore()
    restored["whole"].add_(1)
    assert restored["column"].tolist() == [7, 11]


def test_a_second_sleep_needs_no_more_host_memory_unless_level_2_gave_it_back(target, monkeypatch):
    with drive("tiny-text", target, max_batch=1, max_context=16) as driver:
        engine, info = driver.engine, driver.engine.ready.platform
        if "pinning" in info.defaults or info.shares_host_memory:
            pytest.skip("this device pins no memory of the host's")
        engine.sleep(1)
        engine.wake()
        monkeypatch.setattr("omnihal.runtime.engine.loaded_model.host_memory", lambda: (0, 0))
        engine.sleep(1)
        engine.sleep(2)
        engine.wake()
        with pytest.raises(omnihal.Error, match="sleep at level 2"):
            engine.sleep(1)
