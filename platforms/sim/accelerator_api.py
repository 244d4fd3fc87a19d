"""Makes `torch.accelerator`, `torch.Stream` and `torch.Event` answer for the simulated device.

torch would ask the backend's C++ device guard and allocator, which a Python backend lacks.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from omnihal.platforms.sim import device_module, streams
from omnihal.platforms.sim.graph import Graph, PoolHandle
from omnihal.platforms.sim.state import state


class AcceleratorGraph(Graph):
    """Takes its pool and mode as it is made."""

    def __init__(
        self, keep_graph: bool = False, *, pool: PoolHandle | None = None, capture_error_mode: str = "default"
    ) -> None:
        super().__init__()
        self._options = pool, "global" if capture_error_mode == "default" else capture_error_mode

    def capture_begin(self) -> None:  # type: ignore[override]
        super().capture_begin(*self._options)

    def __enter__(self) -> None:
        device_module.synchronize()
        self.capture_begin()

    def __exit__(self, *exc_info: object) -> None:
        self.capture_end()


def _require(offered: bool, feature: str) -> None:
    if not offered:
        raise RuntimeError(f"the {state.device.type} backend does not support {feature}")


def _for_any_device(real: Any, simulated: Callable[..., object]) -> type:
    """Takes the place of one of torch's classes, whose objects it still makes for other devices."""

    class Either(type):
        def __instancecheck__(cls, instance: object) -> bool:
            own = isinstance(instance, real) or (real is _TorchEvent and isinstance(instance, streams.Event))
            return own if cls is replacement else super().__instancecheck__(instance)

    def new(cls: type, *args: Any, **kwargs: Any) -> object:
        if cls is not replacement:
            return real.__new__(cls, *args, **kwargs)
        device = args[0] if args else kwargs.get("device")
        by_id = len(args) > 1 or "stream_id" in kwargs
        if by_id or (device is not None and torch.device(device).type != state.device.type):
            return real(*args, **kwargs)
        return simulated(**{name: value for name, value in kwargs.items() if name != "device"})

    replacement = Either(real.__name__, (real,), {"__new__": new, "__module__": "torch"})
    return replacement


_TorchEvent = torch.Event


def patch_accelerator(module: ModuleType, has_graphs: bool) -> None:
    """What the stand-in has deleted from its module fails here too."""

    def new_stream(priority: int = 0) -> streams.Stream:
        _require(hasattr(module, "Stream"), "streams")
        return streams.AcceleratorStream()

    def new_event(**flags: bool) -> streams.Event:
        _require(hasattr(module, "Event"), "events")
        return streams.Event(**flags)

    def get_memory_info(device_index: Any = None, /) -> tuple[int, int]:
        _require(hasattr(module, "mem_get_info"), "memory figures")
        return module.mem_get_info()

    class CheckedGraph(AcceleratorGraph):
        def capture_begin(self) -> None:  # type: ignore[override]
            _require(has_graphs, "graphs")
            super().capture_begin()

    answers = {
        "Graph": CheckedGraph,
        "current_device_index": lambda: 0,
        "current_stream": lambda device=None, /: streams.AcceleratorStream.current(),
        "empty_cache": device_module.empty_cache,
        "empty_host_cache": lambda: None,
        "get_memory_info": get_memory_info,
        "max_memory_allocated": lambda device_index=None, /: state.peak_bytes,
        "memory_allocated": lambda device_index=None, /: state.used_bytes,
        "memory_reserved": lambda device_index=None, /: state.used_bytes,
        "reset_peak_memory_stats": lambda device_index=None, /: device_module.reset_peak_memory_stats(),
        "set_device_index": lambda device, /: device_module.set_device(device),
        "set_stream": streams.set_stream,
        "synchronize": lambda device=None, /: device_module.synchronize(),
    }
    vars(torch.accelerator).update({k: v for k, v in answers.items() if hasattr(torch.accelerator, k)})
    vars(torch)["Stream"] = _for_any_device(torch.Stream, new_stream)
    vars(torch)["Event"] = _for_any_device(torch.Event, new_event)
