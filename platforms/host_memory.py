"""How much memory the host can give this process."""

import ctypes
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path

from omnihal.platforms import cgroups

# The controller, the limit's file, and the counter of what cannot be reclaimed: in cgroup v2, and in v1.
_CONTAINERS = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))
_MEMORY_STATUS = struct.Struct("=2I7Q")  # Windows' MEMORYSTATUSEX: its size, the load, total, free, and more.


def host_memory() -> tuple[int, int]:
    """Free and total bytes, within a container's limit."""
    if sys.platform == "win32":
        status = ctypes.create_string_buffer(_MEMORY_STATUS.pack(_MEMORY_STATUS.size, *[0] * 8))
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        total, free = _MEMORY_STATUS.unpack_from(status)[2:4]
        return free, total
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = total // 2  # Where the system does not say.
    with suppress(OSError, KeyError):
        free = _field(Path("/proc/meminfo"), "MemAvailable:") * 1024
    for controller, limit_file, held in _CONTAINERS:
        for folder in cgroups.folders(controller):
            with suppress(OSError, KeyError, ValueError):  # No limit reads as "max", or as a huge number.
                limit = int((folder / limit_file).read_text())
                room = max(limit - _field(folder / "memory.stat", held), 0)
                free, total = min(free, room), min(total, limit)
    return free, total


def _field(path: Path, name: str) -> int:
    return int({line.split()[0]: line.split()[1] for line in path.read_text().splitlines()}[name])
