"""The Platform interface, the ops and the built-in platforms.

A plugin may import the names in `__all__`: here, and in `conformance`, `ops`, `sim` and `triton`.
The package needs only torch and nothing else of omnihal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omnihal.platforms.accelerator import Accelerator
    from omnihal.platforms.flags import hold_flag
    from omnihal.platforms.graphing.callable import graphed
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
    from omnihal.platforms.registry import Plugin, built_in_plugin, open_platform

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
    "built_in_plugin",
    "graphed",
    "hold_flag",
    "host_kernel",
    "open_platform",
]

# Each name is imported when it is first used, so that `errors` can be imported without torch.
_HOMES = {
    "Accelerator": "accelerator",
    "Kernel": "kernel",
    "Plugin": "registry",
    "built_in_plugin": "registry",
    "graphed": "graphing.callable",
    "hold_flag": "flags",
    "host_kernel": "ops.host_kernel",
    "open_platform": "registry",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'interface')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
