"""Gigabytes of pinned host memory, which is slow to allocate and quick to copy to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnihal.platforms import Platform

BLOCK_BYTES = 1 << 30
"""torch rounds a pinned allocation up to a power of two, so pieces are packed into blocks of such a size."""
_ALIGNMENT = 64


def _pack(sizes: Sequence[int]) -> tuple[list[tuple[int, int]], list[int]]:
    """Each piece's block and start, and each block's size."""
    places, used = [], list[int]()
    for size in sizes:
        if not used or used[-1] + size > BLOCK_BYTES:
            used.append(0)
        places.append((len(used) - 1, used[-1]))
        used[-1] += -(-size // _ALIGNMENT) * _ALIGNMENT
    return places, [1 << (size - 1).bit_length() for size in used]


class PinnedMemory:
    """It keeps its blocks, so pieces of the same sizes as last time allocate nothing."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self._blocks: list[Tensor] = []

    def lacks(self, sizes: Sequence[int]) -> int:
        """The bytes that `pieces` would allocate."""
        blocks = _pack(sizes)[1]
        return 0 if blocks == list(map(len, self._blocks)) else sum(blocks)

    def pieces(self, sizes: Sequence[int]) -> list[Tensor]:
        """uint8, of those many bytes each. They take the place of any earlier ones."""
        places, blocks = _pack(sizes)
        if self.lacks(sizes):
            self._blocks = [self.platform.allocate_pinned((size,), torch.uint8) for size in blocks]
        return [self._blocks[block][at : at + size] for (block, at), size in zip(places, sizes, strict=True)]

    def release(self) -> None:
        self._blocks = []
