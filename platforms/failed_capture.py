"""Undoes a failed capture on the backends whose graphs are built like CUDA's."""

from contextlib import suppress
from typing import Any

import torch

_END_RECORDING = ("endAllocateToPool", "endAllocateCurrentStreamToPool")
"""The second is its name up to torch 2.7 and torch_musa 2.7."""


def undo_failed_capture(graph: Any, pool: object, device: torch.device, bindings: Any, prefix: str) -> None:
    """Call it on the capture's stream. `bindings` is the backend's C module, whose names have `prefix`.

    `capture_end` raises before it does its own cleaning. That leaves the allocator recording to the pool
    and unable to free its cache, the pool with a user that never goes, and the default generator refusing
    to work outside a graph.
    """
    graph.reset()  # First, so that whatever a release cleans up by itself is not done twice.
    end = next(name for name in _END_RECORDING if hasattr(bindings, prefix + name))
    with suppress(RuntimeError):  # The pool has stopped recording already.
        getattr(bindings, prefix + end)(device.index, pool)
        getattr(bindings, prefix + "releasePool")(device.index, pool)
    reset_generator(type(graph)(), device, capture_error_mode="thread_local")


def reset_generator(blank: Any, device: torch.device, **options: str) -> None:
    # A capture that succeeds resets the generator. It allocates nothing, so its own pool stays empty.
    scratch = torch.zeros(1, device=device)
    blank.capture_begin(**options)
    scratch.zero_()
    blank.capture_end()
    blank.reset()
