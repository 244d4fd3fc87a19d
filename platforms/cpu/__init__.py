"""The CPU."""

import platform as host
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from omnihal.platforms.cpu.sampling import HOST_SAMPLER
from omnihal.platforms.interface import Platform, PlatformInfo
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.registry import Plugin
from omnihal.platforms.sdpa import SDPA

_KERNELS = {"attention": (SDPA,), "sample": (HOST_SAMPLER,)}


class CpuPlatform(Platform):
    @property
    def info(self) -> PlatformInfo:
        return replace(super().info, hardware=_processor(), compiles=True)

    def kernels(self, op: str) -> Sequence[Kernel]:
        return _KERNELS.get(op, ())


def _processor() -> str:
    try:
        match = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    except OSError:
        match = None
    return match[1] if match else host.machine()


PLUGIN = Plugin(CpuPlatform, interface=1, priority=0)
