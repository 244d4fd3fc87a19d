"""How graphs that are built like CUDA's use their memory pools, and what a failed capture leaves behind."""

from collections import Counter
from typing import Any

from omnihal.platforms.sim import device_module
from omnihal.platforms.sim.graph import Graph, PoolHandle

POOL_BYTES = 2 * 2**20
"""What `memory_reserved` counts for each pool that holds memory: the allocator's smallest segment."""


class Allocator:
    """The caching allocator's record of graph pools."""

    def __init__(self) -> None:
        self.users: Counter[PoolHandle] = Counter()
        self.recording: set[PoolHandle] = set()
        self.holding_memory: set[PoolHandle] = set()

    def begin(self, pool: PoolHandle) -> None:
        if pool in self.recording:
            raise RuntimeError("a capture is already recording to this pool")
        if pool in self.users and not self.users[pool]:
            raise RuntimeError("this pool has been released by all of its graphs")
        self.users[pool] += 1
        self.recording.add(pool)

    def end(self, device: int, pool: PoolHandle) -> None:
        if pool not in self.recording:
            raise RuntimeError("no capture is recording to this pool")
        self.recording.remove(pool)

    def release(self, device: int, pool: PoolHandle) -> None:
        if not self.users[pool]:
            raise RuntimeError("this pool is released more often than it is used")
        self.users[pool] -= 1

    def empty_cache(self) -> None:
        device_module.empty_cache()
        if self.recording:
            raise RuntimeError("the allocator cannot free its cache while a capture records to a pool")
        self.users = +self.users

    def memory_reserved(self, device: Any = None) -> int:
        return device_module.memory_reserved() + POOL_BYTES * len(self.holding_memory & set(self.users))


def add_graphs(module: Any, class_name: str, frees_pools: bool = True) -> Allocator:
    """Gives the allocator, whose `end` and `release` the stand-in offers under its vendor's names."""
    allocator = Allocator()

    class PooledGraph(Graph):
        _held: PoolHandle | None = None

        def capture_begin(self, pool: PoolHandle | None = None, capture_error_mode: str = "global") -> None:
            super().capture_begin(pool, capture_error_mode)
            assert self._handle is not None
            allocator.begin(self._handle)

        def capture_end(self) -> None:
            if self._handle and self._recording and self._recording.pool.spare:
                allocator.holding_memory.add(self._handle)
            super().capture_end()  # If this raises, the pool is neither ended nor ever released.
            assert self._handle is not None
            allocator.end(0, self._handle)
            self._held = self._handle

        def reset(self) -> None:
            super().reset()
            self.__del__()

        def __del__(self) -> None:
            if self._held and frees_pools:
                allocator.release(0, self._held)
            self._held = None

    PooledGraph.__name__ = class_name
    setattr(module, class_name, PooledGraph)
    module.empty_cache = allocator.empty_cache
    module.memory_reserved = allocator.memory_reserved
    return allocator
