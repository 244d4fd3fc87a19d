"""Products of many tokens by a quantised weight, which is unpacked tile by tile, or ahead of torch's product.

Both give [tokens, parts, outputs], for `epilogue.finish`.
"""

from operator import itemgetter

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.op import bucket
from omnihal.platforms.ops.quantised_weight import QuantisedWeight
from omnihal.platforms.triton.chip import chip_of
from omnihal.platforms.triton.float8 import from_fp8
from omnihal.platforms.triton.launch import await_previous, blocks, launch_options, prefetch, release_next
from omnihal.platforms.triton.quantised_tiles import MOST_UNPACKED, PREFETCH_BYTES, matrix_tile


@triton.jit
def _levels(
    packed: tl.tensor, DTYPE: tl.constexpr, LAYOUT: tl.constexpr, NATIVE_FP8: tl.constexpr
) -> tl.tensor:
    """The exact values of a tile of bytes, in a 16-bit dtype. Nibbles come less 8."""
    if LAYOUT == "fp8":
        levels = from_fp8(packed, DTYPE, NATIVE_FP8)
    elif LAYOUT == "int8":
        levels = packed.to(DTYPE)
    else:  # A nibble goes in the last bits of a float whose last place is worth 1, which saves a conversion.
        BASE: tl.constexpr = 0x6400 if tl.float16 == DTYPE else 0x4300
        pairs = packed.to(tl.uint32) * 0x1001 & 0x000F000F | BASE * 0x10001
        levels = tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)
        levels -= tl.full((), BASE + 8, tl.uint16).to(DTYPE, bitcast=True)
    return levels


@triton.jit(do_not_specialize=["tokens", "steps"])
def _quantised_matmul(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    parts: tl.tensor,
    x_stride: tl.tensor,
    tokens: tl.tensor,
    steps: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    AHEAD: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is (token block, row block, split). Where a step lies in one group, its sums are scaled."""
    release_next(DEPENDENT)
    DTYPE: tl.constexpr = x.dtype.element_ty
    PER_BYTE: tl.constexpr = 2 if LAYOUT == "int4" else 1
    WITHIN: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[None, :]
    outputs = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    rows = tl.minimum(outputs, OUTPUTS - 1)
    bytes_at = values + rows.to(tl.int64) * (INPUTS // PER_BYTE) + tl.arange(0, DEPTH // PER_BYTE)[None, :]
    x_at = x + token * x_stride + tl.arange(0, DEPTH)[:, None]
    if DEPENDENT:
        first_byte = tl.program_id(2) * steps * (DEPTH // PER_BYTE)
        prefetch(values + rows.to(tl.int64) * (INPUTS // PER_BYTE) + first_byte, AHEAD)
    await_previous(DEPENDENT)

    y = tl.full((ROWS, TOKENS), 0, tl.float32)
    for step in range(steps):
        start = (tl.program_id(2) * steps + step) * DEPTH
        packed = tl.load(bytes_at + (tl.program_id(2) * steps + step) * (DEPTH // PER_BYTE))
        levels = _levels(packed, DTYPE, LAYOUT, NATIVE_FP8)
        inputs = tl.load(x_at + start, token < tokens, 0.0)
        groups = rows * (INPUTS // GROUP) + start // GROUP + tl.arange(0, WITHIN)[None, :]
        levels = tl.reshape(levels, (ROWS, WITHIN, DEPTH // WITHIN))
        if zeros is not None:
            levels -= (tl.load(zeros + groups) - 8.0 * (PER_BYTE - 1)).to(DTYPE)[:, :, None]
        if WITHIN > 1:
            levels *= tl.load(scales + groups).to(DTYPE)[:, :, None]
        levels = tl.reshape(levels, (ROWS, DEPTH))
        if WITHIN > 1 or GROUP == INPUTS:
            y = tl.dot(levels, inputs, y)
        else:
            y += tl.dot(levels, inputs) * tl.load(scales + groups).to(tl.float32)
    if GROUP == INPUTS:
        y *= tl.load(scales + rows).to(tl.float32)
    part = token.to(tl.int64) * tl.num_programs(2) + tl.program_id(2)
    tl.store(parts + part * OUTPUTS + outputs, y, (token < tokens) & (outputs < OUTPUTS))


def tiled_product(x: Tensor, weight: QuantisedWeight, dependent: bool) -> Tensor:
    tokens, (outputs, inputs), chip = x.shape[0], weight.shape, chip_of(x.device)
    # The scales of 8 bits may be too small for float16, so only nibbles are scaled ahead of the product.
    nibbles = weight.layout == "int4"
    most_depth = inputs if nibbles and weight.group.bit_count() == 1 else weight.group
    tile = matrix_tile(bucket(tokens), outputs, inputs, most_depth, nibbles, chip.shared_bytes)
    parts = x.new_empty(tokens, tile.splits, outputs, dtype=torch.float32)
    _quantised_matmul[blocks(tokens, tile.tokens), blocks(outputs, tile.rows), tile.splits](
        x, weight.values, weight.scales, weight.zeros, parts, x.stride(0), tokens,
        inputs // tile.depth // tile.splits, outputs, inputs, weight.group, weight.layout,
        tile.rows, tile.tokens, tile.depth, min(weight.values.shape[1] // tile.splits, PREFETCH_BYTES),
        chip.converts_fp8, num_stages=tile.stages, num_warps=tile.warps, **launch_options(dependent),
    )  # fmt: skip
    return parts


@triton.jit(do_not_specialize=["units"])
def _unpack(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    units: tl.tensor,
    GROUP: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A unit is eight weights, which one thread stores at once."""
    release_next(DEPENDENT)
    BYTES: tl.constexpr = 4 if LAYOUT == "int4" else 8
    unit = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), units - 1)[:, None]
    packed = tl.load(values + unit * BYTES + tl.arange(0, BYTES)[None, :])
    levels = _levels(packed, tl.float16, LAYOUT, NATIVE_FP8).to(tl.float32)
    if zeros is not None:
        levels -= tl.load(zeros + unit // (GROUP // 8)) - (8.0 if LAYOUT == "int4" else 0.0)
    levels *= tl.load(scales + unit // (GROUP // 8)).to(tl.float32)
    await_previous(DEPENDENT)
    tl.store(out + unit * 8 + tl.arange(0, 8)[None, :], levels)


def unpacked_product(x: Tensor, weight: QuantisedWeight, dependent: bool) -> Tensor:
    (outputs, inputs), block = weight.shape, 512
    step = min(blocks(outputs, 128 * blocks(outputs * inputs, MOST_UNPACKED)) * 128, outputs)
    y, room = x.new_empty(x.shape[0], outputs), x.new_empty(step, inputs)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        part = weight.apply(itemgetter(rows))
        dense = room[: part.shape[0]]
        _unpack[(blocks(dense.numel() // 8, block),)](
            part.values, part.scales, part.zeros, dense, dense.numel() // 8, weight.group, weight.layout,
            block, chip_of(x.device).converts_fp8, **launch_options(dependent),
        )  # fmt: skip
        torch.mm(x, dense.T, out=y[:, rows])
    return y[:, None]
