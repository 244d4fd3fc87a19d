"""The Platform interface, the ops and the built-in platforms.

These are the names that a plugin may import. The package needs only torch and nothing else of omnihal.
"""

from omnihal.platforms.accelerator import Accelerator
from omnihal.platforms.flags import hold_flag
from omnihal.platforms.interface import (
    Event,
    Graph,
    Memory,
    Platform,
    PlatformInfo,
    Probe,
    Stream,
    WorkerSettings,
)
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.ops.host_kernel import host_kernel
from omnihal.platforms.registry import Plugin, open_platform

__all__ = [
    "Accelerator",
    "Event",
    "Graph",
    "Kernel",
    "Memory",
    "Platform",
    "PlatformInfo",
    "Plugin",
    "Probe",
    "Stream",
    "WorkerSettings",
    "hold_flag",
    "host_kernel",
    "open_platform",
]
