"""A model's end gives back what it took: flags, memory and its thread."""

import gc
import subprocess
import sys
import threading

import pytest
import torch

import omnihal
from omnihal.platforms import open_platform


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


def test_a_script_that_never_closes_its_model_exits_cleanly_and_imports_no_simulator():
    script = (
        "import sys, omnihal; m = omnihal.load('tiny-text', random_weights=True); s = m.stream_text('Hi'); "
        "next(s); print([name for name in sys.modules if name.startswith('omnihal.platforms.sim.')])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")
