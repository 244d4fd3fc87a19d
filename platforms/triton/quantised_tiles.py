"""Which kernel serves a quantised product, and with which tile. All that there is to tune is here.

The figures are fitted to whole decode steps on an H100.
"""

import functools
import math
from typing import NamedTuple

from omnihal.platforms.triton.chip import MULTIPROCESSORS
from omnihal.platforms.triton.launch import blocks, clamp, power_of_two

CHUNK = {"fp8": 16, "int8": 16, "int4": 32}
"""The weights in 16 bytes, which one thread loads at once. They share a scale."""
MATVEC_TOKENS = 2
SMALL, SMALL_MATVEC_TOKENS = 8 << 20, 4
"""A small weight waits on latency, so one launch beats three up to more tokens."""
TILED_TOKENS = 256
"""With more, unpacking the weight once for the vendor's product beats unpacking it for each tile."""
SCALED_TOKENS = 128
"""From this bucket on arithmetic is the limit, which FP8 activations halve."""
MOST_UNPACKED = 1 << 26
"""Weights that are held in the activations' dtype at a time."""
PREFETCH_BYTES = 512
"""Of each row of a tile, asked for while earlier kernels run. The programs that fit make that about 8 MB."""


class VectorTile(NamedTuple):
    rows: int
    threads: int
    """Each holds a chunk of every row. A row takes as many such pieces as it needs."""


class MatrixTile(NamedTuple):
    rows: int
    tokens: int
    depth: int
    splits: int
    """Programs that share a row's inputs, where the rows alone cannot fill the chip."""
    stages: int
    warps: int


def fp8_tile(outputs: int, inputs: int) -> tuple[int, int]:
    """Rows and warps for `matvec.py`, which takes the small weights that have a scale for each row."""
    if outputs <= 1024:
        return (4, 2) if inputs <= 2048 else (2, 8)
    return 4, clamp(power_of_two(inputs) // 2048, 1, 16)


@functools.cache
def vector_tile(outputs: int, chunks: int, warp_size: int) -> VectorTile:
    """Eight rows share the work on the input, and take 32 registers.

    Only a row's first piece arrives while earlier kernels run, so pieces are long, and few threads idle.
    """
    if outputs <= 1024:  # Too few programs to hide one another's waits, so a row is one piece if it can be.
        return VectorTile(4, clamp(power_of_two(chunks), warp_size, 256))
    sizes = [size for size in (256, 128, 64, 32) if size >= warp_size]
    threads = min(sizes, key=lambda size: blocks(chunks, size) * (size + 8))
    return VectorTile(8 if outputs > (8192 if threads == 256 else 2048) else 4, threads)


@functools.cache
def matrix_tile(
    tokens: int, outputs: int, inputs: int, most_depth: int, nibbles: bool, memory: int
) -> MatrixTile:
    """The weight is the left operand, which Hopper reads from registers, 64 rows to four warps.

    Bytes wait on memory, so one deep pipeline fills a multiprocessor. Nibbles wait on unpacking, so two do.
    """
    height = clamp(tokens, 32, 128)
    rows = 128 if height > (32 if nibbles else 64) else 64
    sharing = 2 if nibbles or rows > 64 else 1
    tiles = blocks(outputs, rows) * blocks(tokens, height)
    wanted = sharing * MULTIPROCESSORS // tiles
    deepest = 256 if nibbles and height <= 32 and wanted else 128 if height <= 64 else 64
    depth = math.gcd(most_depth, deepest)
    splits = max(count for count in range(1, clamp(wanted, 1, 8) + 1) if inputs // depth % count == 0)
    stage_bytes = depth * (rows // (1 + nibbles) + 2 * height)
    stages = clamp(memory // sharing // stage_bytes - 1, 2, 8 // sharing)
    return MatrixTile(rows, height, depth, splits, stages, rows // 16)
