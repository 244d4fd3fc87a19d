"""16-bit copies of the float32 weights that 16 bits hold exactly, as those from a 16-bit file are.

A step of few tokens takes as long as reading its weights, so a copy halves it and changes no result.
"""

import ctypes
import mmap
import sys
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from omnihal.platforms.devices.cpu.launch import DTYPES, capture, library
from omnihal.platforms.devices.cpu.locks import process_lock
from omnihal.platforms.devices.cpu.pool import map_memory
from omnihal.platforms.fallbacks import warn_once
from omnihal.platforms.host_memory import host_memory

SMALLEST = 1 << 16
"""Smaller weights stay in the processor's caches."""


class _Copy:
    def __init__(self, tensor: Tensor | None) -> None:
        self.held = tensor
        self.find = None if tensor is None else weakref.ref(tensor)
        """None where the weight has no copy. A graph may keep alive one that is no longer held."""


# By storage, and then by place in it, so that a copy dies with its weight's memory.
_copies: weakref.WeakKeyDictionary[Any, dict[tuple[int, torch.Size], _Copy]] = weakref.WeakKeyDictionary()
_lock = process_lock()


def narrowest(weight: Tensor) -> Tensor:
    """The weight's values in the fewest bytes. They must not change after this call."""
    if weight.dtype != torch.float32 or weight.numel() < SMALLEST or not weight.is_contiguous():
        return weight
    if capture.recorder and capture.recorder.made(weight):  # Each replay gives it new values.
        return weight
    with _lock:
        copies, place = _copies.setdefault(weight.untyped_storage(), {}), (weight.data_ptr(), weight.shape)
        copy = copies.get(place)
        if copy and copy.find:
            copy.held = copy.find()
        if copy is None or (copy.find and copy.held is None):
            copy = copies[place] = _Copy(_narrowed(weight))
        return weight if copy.held is None else copy.held


def release_copies() -> None:
    """Frees those that no graph reads. Each is made again at its next use."""
    with _lock:
        for copy in _all():
            copy.held = None


def _all() -> list[_Copy]:
    return [copy for copies in _copies.values() for copy in copies.values()]


def _narrowed(weight: Tensor) -> Tensor | None:
    for dtype in (torch.bfloat16, torch.float16):
        if _narrow(weight, SMALLEST, dtype, None) and _has_room(size := weight.numel() * dtype.itemsize):
            memory = map_memory(size)  # A tensor that torch allocated in a capture would lie in the pool.
            if sys.platform == "linux":
                with suppress(AttributeError, OSError):  # Huge pages are read faster.
                    memory.madvise(mmap.MADV_HUGEPAGE)
            copy = torch.frombuffer(memory, dtype=dtype).view(weight.shape)
            if _narrow(weight, weight.numel(), dtype, copy.data_ptr()):
                return copy
    return None


def _narrow(weight: Tensor, count: int, dtype: torch.dtype, out: int | None) -> bool:
    sizes = ctypes.c_int64(count), ctypes.c_int64(DTYPES[dtype])
    return bool(library().functions.narrow(ctypes.c_void_p(weight.data_ptr()), *sizes, ctypes.c_void_p(out)))


def _has_room(size: int) -> bool:
    """The copies take at most a third of what would be free, since a KV pool may yet write half of it."""
    held = sum(copy.held.nbytes for copy in _all() if copy.held is not None)
    has_room = 3 * (held + size) <= host_memory()[0] + held
    if not has_room:
        warn_once("memory is too short for 16-bit copies of the weights; dtype bfloat16 would decode faster")
    return has_room
