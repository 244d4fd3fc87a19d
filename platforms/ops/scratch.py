"""Finds a kernel that frees memory which one of its graphs still uses, as a growing scratch buffer does."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from omnihal.platforms.ops.comparison import Disagreement, identical

_MARK = 0x5A5A5A5A
_SIZES = tuple(1 << power for power in range(18, 6, -1))
"""In int32 elements: from 1 MiB down to an allocator's smallest block."""


@contextmanager
def watching_freed_memory(device: torch.device, copies: int) -> Iterator[None]:
    """Fills what the allocator has to spare with marks, and raises if the enclosed work changes one.

    A replay through a freed buffer still gives the right result. The harm is to that memory's next owner.
    """
    sizes = [size for size in _SIZES for _ in range(copies)]
    marks = [torch.full((size,), _MARK, dtype=torch.int32, device=device) for size in sizes]
    yield
    joined = torch.cat(marks)
    if not identical(joined, torch.full_like(joined, _MARK)):
        raise Disagreement("its replay writes to memory that it has freed")
