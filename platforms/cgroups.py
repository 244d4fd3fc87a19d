"""Finds the control groups whose limits apply to this process, as a container or systemd sets them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def folders(controller: str = "") -> Iterator[Path]:
    """Of the process's group and each one above it: under a cgroup v1 controller, or else in v2.

    Some may not exist, since a container often has its own group mounted as the root.
    """
    group = PurePosixPath()
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = PurePosixPath(path.lstrip("/"))
    return (ROOT / controller / each for each in (group, *group.parents))
