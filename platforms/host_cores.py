"""How many of the host's cores this process can keep busy, and the threads that follow from that."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from omnihal.platforms import cgroups


def host_cores() -> int:
    """Within the process's affinity and a container's CPU quota, which is rounded up."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for controller, files in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        for folder in cgroups.folders(controller):
            with suppress(OSError, ValueError):  # No quota reads as "max" in v2, and as -1 in v1.
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def default_threads() -> int:
    """torch's own choice, which ignores a quota, cut to `host_cores`. `OMP_NUM_THREADS` is taken as it is."""
    threads = torch.get_num_threads()
    return threads if os.environ.get("OMP_NUM_THREADS") else min(threads, host_cores())


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count != before:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)
