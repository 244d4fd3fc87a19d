"""Gives back the memory that requests have finished with, without holding up the streams."""

import asyncio
import ctypes
import gc
import os
import platform
from collections.abc import Callable
from time import monotonic

from omnihal.runtime.worker.pools import end_threads

_SETTINGS = (  # The number in malloc.h, the user's variable, and our value.
    (-8, "MALLOC_ARENA_MAX", 2),
    (-3, "MALLOC_MMAP_THRESHOLD_", 1 << 20),
    (-1, "MALLOC_TRIM_THRESHOLD_", 4 << 20),
)
_BUSY_COLLECTION_SECONDS = 20
_YOUNG_OBJECTS = 20_000
"""Between two partial collections. At Python's 700 they take a tenth of a busy server's time."""


def bound_free_memory() -> None:
    """Call it before the process has many threads, since glibc then fixes the number of its heaps.

    glibc deals threads out to eight heaps a core, and each heap keeps the most that it ever held. With its
    pools of threads, a server on 16 cores would creep up by a gigabyte.
    """
    if platform.libc_ver()[0] != "glibc" or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    for number, variable, value in _SETTINGS:
        if variable not in os.environ:
            ctypes.CDLL(None).mallopt(number, value)


def give_back_peak() -> None:
    """For a server with no request: frees the threads and the heap that its busiest moment left."""
    end_threads()
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


async def collect_in_lulls(is_busy: Callable[[], bool]) -> None:
    """Takes over Python's full garbage collections, each of which stops every stream for tens of ms.

    Python runs them when objects multiply: in a burst of requests, when new streams have least in hand.
    """
    young, *older = gc.get_threshold()
    gc.freeze()  # What the imports made.
    gc.set_threshold(_YOUNG_OBJECTS, 1, 2**30)
    try:
        collected = monotonic()
        while True:
            await asyncio.sleep(1)
            new_objects, *collections = gc.get_count()
            if new_objects < young and not any(collections):
                collected = monotonic()
            elif not is_busy() or monotonic() - collected > _BUSY_COLLECTION_SECONDS:
                gc.collect()
                collected = monotonic()
    finally:
        gc.set_threshold(young, *older)
