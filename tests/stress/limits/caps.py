"""Caps on what a refusal may cost."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Event

import psutil
import pytest

import omnihal

MIB = 2**20
MOST_BYTES = 1280 * MIB
"""Of growth in resident memory, for a process and its children together."""
MOST_SECONDS = 10
"""Of processor time, which does not depend on what else the machine runs."""


def case(name, says, arguments):
    """`says` is a regex for the refusal. `arguments` is a function, since they may take much memory."""
    return pytest.param(says, arguments, id=name)


@contextmanager
def capped(pid=None, most_bytes=MOST_BYTES, most_seconds=MOST_SECONDS):
    """Fails if the block costs a process (this one by default) and its children more than the caps."""
    process, done = psutil.Process(pid), Event()
    memory, seconds = _usage(process)

    def watch():
        peak = memory
        while not done.wait(0.02):
            peak = max(peak, _usage(process)[0])
        return peak, time.thread_time() if pid is None else 0

    with ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(watch)
        try:
            yield
        finally:
            done.set()
    (peak, watching), (memory_after, seconds_after) = watcher.result(), _usage(process)
    assert max(peak, memory_after) - memory <= most_bytes, "too much memory"
    assert seconds_after - seconds - watching <= most_seconds, "too much processor time"


@contextmanager
def refused(says):
    with capped(), pytest.raises(omnihal.InvalidRequest, match=says):
        yield


def _usage(process):
    """Resident bytes, and processor seconds including those of children that have ended."""
    memory, seconds = 0, 0.0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            # Until its exec, a new child shows all of its parent's memory.
            if each == process or each.cmdline() != process.cmdline():
                memory += each.memory_info().rss
            seconds += sum(each.cpu_times()[:4])
    return memory, seconds
