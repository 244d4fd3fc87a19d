"""Keeps the C library from hoarding the memory that requests have freed."""

import ctypes
import os
import platform

_SETTINGS = (  # The number in malloc.h, the user's variable, and our value.
    (-8, "MALLOC_ARENA_MAX", 2),
    (-3, "MALLOC_MMAP_THRESHOLD_", 1 << 20),
    (-1, "MALLOC_TRIM_THRESHOLD_", 4 << 20),
)


def bound_free_memory() -> None:
    """Call it before the process has many threads, since glibc then fixes the number of its heaps.

    glibc deals threads out to eight heaps a core, and each heap keeps the most that it ever held. With a
    thread for each request, a server on 16 cores would creep up by a gigabyte.
    """
    if platform.libc_ver()[0] != "glibc" or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    for number, variable, value in _SETTINGS:
        if variable not in os.environ:
            ctypes.CDLL(None).mallopt(number, value)
