"""How much memory the host can give this process."""

import os
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def _field(path: Path, name: str) -> int:
    return int({line.split()[0]: line.split()[1] for line in path.read_text().splitlines()}[name])


def host_memory() -> tuple[int, int]:
    """Free and total bytes, within a container's limit."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = total // 2  # Where the system does not say.
    with suppress(OSError, KeyError):
        free = _field(Path("/proc/meminfo"), "MemAvailable:") * 1024
    with suppress(OSError, KeyError, ValueError):  # No limit reads as "max".
        limit = int((CGROUP / "memory.max").read_text())
        free, total = min(free, max(limit - _field(CGROUP / "memory.stat", "anon"), 0)), min(total, limit)
    return free, total
