"""The names of `torch.<device type>`: those of `torch.cuda` that vendors' modules have too."""

import gc
from typing import Any

import torch
from torch import OutOfMemoryError, Tensor

from omnihal.platforms.sim import waits
from omnihal.platforms.sim.capture import captures
from omnihal.platforms.sim.graph import Graph, PoolHandle, graph_pool_handle
from omnihal.platforms.sim.state import state
from omnihal.platforms.sim.streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from omnihal.platforms.sim.violation import Rule, violation

__all__ = [
    "Event",
    "OutOfMemoryError",
    "Stream",
    "StreamContext",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_rng_state",
    "graph",
    "graph_pool_handle",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "set_device",
    "set_rng_state",
    "set_stream",
    "stream",
    "synchronize",
]


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    index = device if isinstance(device, int) else torch.device(device).index
    if index and index > 0:
        raise violation(Rule.MIXING, f"there is no device {index}; the simulator has one in each process")


class device:
    def __init__(self, device: Any) -> None:
        self._device = device

    def __enter__(self) -> None:
        set_device(self._device or 0)

    def __exit__(self, *error: object) -> None:
        pass


def get_device_name(device: Any = None) -> str:
    return "simulated accelerator"


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return including_emulation or state.rules.bfloat16


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16] if state.rules.bfloat16 else [torch.float16]


def synchronize(device: Any = None) -> None:
    waits.wait_for_device()


def is_current_stream_capturing() -> bool:
    return state.thread.timeline in captures


class graph:
    def __init__(
        self,
        graph: Graph,
        pool: PoolHandle | None = None,
        stream: Stream | None = None,
        capture_error_mode: str = "global",
    ) -> None:
        self._graph, self._pool, self._mode = graph, pool, capture_error_mode
        self._context = StreamContext(stream or Stream())

    def __enter__(self) -> None:
        synchronize()
        gc.collect()
        self._context.__enter__()
        try:
            self._graph.capture_begin(self._pool, self._mode)
        except BaseException:
            self._context.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        self._graph.capture_end()  # If this raises the stream is not restored, as in the vendors' modules.
        self._context.__exit__()


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return state.rules.memory - state.used_bytes, state.rules.memory


def memory_allocated(device: Any = None) -> int:
    return state.used_bytes


def memory_reserved(device: Any = None) -> int:
    return state.used_bytes


def max_memory_allocated(device: Any = None) -> int:
    return state.peak_bytes


def reset_peak_memory_stats(device: Any = None) -> None:
    state.peak_bytes = state.used_bytes


def empty_cache() -> None:
    with state.lock:
        waits.check_captures("empty_cache()")


def manual_seed(seed: int) -> None:
    state.generator.manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    manual_seed(seed)


def initial_seed() -> int:
    return state.generator.initial_seed()


def get_rng_state(device: Any = None) -> Tensor:
    return state.generator.get_state()


def set_rng_state(new_state: Tensor, device: Any = None) -> None:
    state.generator.set_state(new_state)
