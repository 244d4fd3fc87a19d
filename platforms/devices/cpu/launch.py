"""Calls of the C kernels: run at once, or handed to the capture that is open on this thread."""

import ctypes
import functools
import struct
import threading
from typing import Protocol

import torch
from torch import Tensor

from omnihal.platforms.devices.cpu.library import Library, native_library

Argument = Tensor | torch.dtype | int | float | None

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_WORTH_A_THREAD = 1 << 14


class Recorder(Protocol):
    def add_launch(self, words: bytes, tensors: list[Tensor]) -> None:
        """The words are as c/team.c reads them, and point into the tensors."""

    def made(self, tensor: Tensor) -> bool: ...


class _Capture(threading.local):
    recorder: Recorder | None = None


capture = _Capture()


@functools.cache
def library() -> Library:
    loaded = native_library()
    assert isinstance(loaded, Library)
    return loaded


@functools.cache
def address(kernel: str) -> int | None:
    return ctypes.cast(library().functions[kernel], ctypes.c_void_p).value


def launch(kernel: str, units: int, unit_size: int, *arguments: Argument) -> None:
    """The arguments fill the kernel's struct. `unit_size` is about how many values one unit reads."""
    layout, tensors, grain = "4q", [], -(-_WORTH_A_THREAD // max(unit_size, 1))
    values: list[float | None] = [address(kernel), units, grain, len(arguments)]
    for argument in arguments:
        layout += "d" if type(argument) is float else "q"
        if isinstance(argument, int | float):
            values.append(argument)
        elif isinstance(argument, torch.dtype):
            values.append(DTYPES[argument])
        elif argument is None:
            values.append(0)
        else:
            values.append(argument.data_ptr())
            tensors.append(argument)
    if capture.recorder:
        capture.recorder.add_launch(struct.pack(layout, *values), tensors)
    else:
        run(struct.pack(layout, *values))


def run(words: bytes) -> None:
    """Runs launches in order, and wakes the threads once for them all."""
    loaded = library()
    if loaded.functions.run(words, len(words) // 8, torch.get_num_threads(), loaded.in_parallel):
        raise IndexError("a token id, page or slot is out of range")


def dense(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """An input as a kernel reads it. It is nearly always so already."""
    return None if tensor is None else (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()
