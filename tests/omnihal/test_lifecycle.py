"""A model's end gives back what it took: flags, memory and its thread."""

import gc
import signal
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest
import torch

import omnihal
from omnihal.plan import Plan
from omnihal.platforms import open_platform
from omnihal.runtime.loading.weights import RandomSource
from omnihal.runtime.messages import Request
from omnihal.runtime.settings import Settings
from omnihal.runtime.tokens import Tokens
from omnihal.runtime.worker.inbox import Inbox


def test_close_fails_running_calls_and_restores_the_callers_flags(target):
    torch.set_float32_matmul_precision("high")
    try:
        with omnihal.load("tiny-text", **target, dtype="float32", random_weights=True) as model:
            stream = model.stream_text("Hi")
            next(stream)
            assert torch.get_float32_matmul_precision() == "highest"
        for call in (lambda: list(stream), model.stats):
            with pytest.raises(omnihal.Error, match="the model is closed"):
                call()
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.heavy
def test_close_gives_the_devices_memory_back(target):
    platform = open_platform(**target)
    if "memory" in platform.info.defaults:
        pytest.skip("the platform reports the host's memory")
    with omnihal.load("tiny-text", **target, dtype="float32", random_weights=True, kv_tokens=2**20) as model:
        model.generate("Hi", max_tokens=3)
        held = platform.memory().free
    assert platform.memory().free - held >= 2**29


def test_a_model_that_is_dropped_ends_its_thread():
    before = set(threading.enumerate())
    model = omnihal.load("tiny-text", device="cpu", random_weights=True)
    (thread,) = set(threading.enumerate()) - before
    del model
    gc.collect()
    assert not thread.is_alive()


@pytest.mark.slow
def test_a_script_that_never_closes_its_model_exits_cleanly_and_imports_no_simulator():
    script = (
        "import sys, omnihal; m = omnihal.load('tiny-text', random_weights=True); s = m.stream_text('Hi'); "
        "next(s); print([name for name in sys.modules if name.startswith('omnihal.platforms.sim.')])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")


def test_an_interrupted_load_reads_no_further_tensor(monkeypatch, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    read, names, closing = RandomSource.read, [], threading.Event()
    put = Inbox.put
    monkeypatch.setattr(Inbox, "put", lambda *given: (put(*given), closing.set()))

    def interrupt_and_read(self, name, *rest):
        names.append(name)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        closing.wait(60)
        return read(self, name, *rest)

    monkeypatch.setattr(RandomSource, "read", interrupt_and_read)
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        omnihal.load("tiny-text", device="cpu", random_weights=True)
    for thread in set(threading.enumerate()) - before:
        thread.join()
    assert len(names) == 1


def test_a_forked_process_gets_an_error_and_not_a_hang(monkeypatch):
    with omnihal.load("tiny-text", device="cpu", random_weights=True) as model:
        monkeypatch.setattr("os.getpid", lambda: -1)
        with pytest.raises(omnihal.Error, match="does not survive a fork"):
            model.generate("Hi")


def test_a_request_that_the_engine_cannot_take_fails_alone():
    empty, valid = (Request(Tokens.causal(np.zeros((length, 1), np.int64)), 1) for length in (0, 1))
    with closing(Plan.make("tiny-text", Settings(device="cpu", random_weights=True)).start()) as client:
        with pytest.raises(omnihal.Error, match="ValueError"):
            next(client.stream(empty))
        assert next(client.stream(valid)).finish_reason == "length"
