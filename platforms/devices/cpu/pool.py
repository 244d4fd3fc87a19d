"""The memory that one platform's graphs share."""

import mmap
import weakref
from collections import defaultdict

import torch
from torch import Tensor


def map_memory(size: int) -> mmap.mmap:
    """Zeros that take memory only once written, and go back to the system when they are freed."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


class Pool:
    """Blocks whose sizes are powers of two."""

    def __init__(self) -> None:
        self._blocks: dict[int, mmap.mmap] = {}  # By address.
        self._free: dict[int, list[mmap.mmap]] = defaultdict(list)  # By size.

    def start_capture(self) -> None:
        """Every block is free again: a graph's results last only until the next capture or replay."""
        self._free = defaultdict(list)
        for block in reversed(self._blocks.values()):
            self._free[len(block)].append(block)

    def take(self, like: Tensor) -> Tensor:
        """A tensor laid out as `like`. Its block is free for the capture again once no view of it lives."""
        size = 1 << (max(like.untyped_storage().nbytes(), mmap.PAGESIZE) - 1).bit_length()
        free = self._free[size]
        block = free.pop() if free else map_memory(size)
        in_use = memoryview(block)
        weakref.finalize(in_use, free.append, block)
        tensor = _laid_out(in_use, like)
        self._blocks[tensor.untyped_storage().data_ptr()] = block
        return tensor

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._blocks

    def alias(self, tensor: Tensor) -> Tensor:
        """The same memory, for a graph to keep. It does not count as a use of a block."""
        block = self._blocks.get(tensor.untyped_storage().data_ptr())
        return tensor if block is None else _laid_out(block, tensor)


def _laid_out(block: mmap.mmap | memoryview, like: Tensor) -> Tensor:
    whole = torch.frombuffer(block, dtype=like.dtype)
    return whole.as_strided(like.shape, like.stride(), like.storage_offset())
