"""A worker process that has frozen or hung is ended, and one that is slow is not."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import psutil
import pytest

import omnihal
from omnihal.runtime.worker import liveness
from omnihal.runtime.worker.liveness import Liveness, Pulse

BUSY, BLOCKED = "while True: pass", "import time; time.sleep(600)"


@pytest.fixture
def impatient(monkeypatch):
    for name, seconds in (("PULSE_SECONDS", 0.1), ("FROZEN_SECONDS", 0.5), ("HUNG_SECONDS", 0.5)):
        monkeypatch.setattr(liveness, name, seconds)


@contextmanager
def watched(program):
    ended = threading.Event()
    with subprocess.Popen([sys.executable, "-c", program]) as process, ThreadPoolExecutor() as pool:
        watch = Liveness(process.pid)
        watch.loading = False
        try:
            yield watch, pool.submit(watch.await_failure, ended)
        finally:
            ended.set()
            process.kill()


def outcome(program, pulse):
    """`pulse` makes the next one, or is None for a process that sends none."""
    with watched(program) as (watch, failure):
        for _ in range(75):
            watch.pulse = pulse() if pulse else watch.pulse
            if wait([failure], 0.02).done:
                return str(failure.result())
    return "alive"


def test_a_long_compile_a_slow_step_and_idleness_are_no_failure(impatient, monkeypatch):
    monkeypatch.setattr(liveness, "_COMPUTING", 0)  # On a busy machine a process gets little of a core.
    assert outcome(BUSY, None) == outcome(BUSY, lambda: Pulse(7)) == "alive"
    assert outcome(BLOCKED, lambda: Pulse(None)) == "alive"


@pytest.mark.parametrize(("program", "on_host"), [(BLOCKED, True), (BUSY, False)])
def test_a_step_that_is_blocked_or_spins_on_a_device_is_a_hang(impatient, program, on_host):
    with watched(program) as (watch, failure):
        watch.computes_on_host = on_host
        while not wait([failure], 0.02).done:
            watch.pulse = Pulse(7)
    assert "hung in a step" in str(failure.result())


def test_a_stopped_worker_is_ended_and_its_calls_fail(monkeypatch):
    before = set(psutil.Process().children())
    with omnihal.load("tiny-text", random_weights=True, device="cpu", worker="process") as model:
        (worker,) = set(psutil.Process().children()) - before
        worker.suspend()
        monkeypatch.setattr(liveness, "FROZEN_SECONDS", 1)
        with pytest.raises(omnihal.Error, match="was frozen"):
            model.generate([1])
        assert not worker.is_running()
