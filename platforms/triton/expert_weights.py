"""Reads a tile of a stack of experts' matrices, which may be quantised."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.quantised_weight import Weight
from omnihal.platforms.triton.chip import chip_of
from omnihal.platforms.triton.float8 import from_fp8


def stack_arguments(stack: Weight, depth: int) -> dict[str, Any]:
    """A kernel's keywords for `load_tile`, whose tiles start at multiples of `depth`."""
    inputs = stack.shape[1]
    if isinstance(stack, Tensor):
        values, scales, zeros, layout, group = stack.contiguous(), None, None, "plain", inputs
    else:
        (values, scales, zeros, layout), group = stack, stack.group
    span = depth if group == inputs else math.gcd(group, depth)
    form = {"LAYOUT": layout, "GROUP": group, "SPAN": span, "NATIVE": chip_of(values.device).converts_fp8}
    return {"values": values, "scales": scales, "zeros": zeros, "INPUTS": inputs, "DEPTH": depth, **form}


@triton.jit
def load_tile(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """[rows, DEPTH] from the input `start` on: in float32 if it is quantised, where `SPAN` inputs share a
    scale. `rows` is int64 [rows, 1]. It is 0 where they are not `live`, and finite past their end."""
    PER_BYTE: tl.constexpr = 2 if LAYOUT == "int4" else 1
    at = start // PER_BYTE + tl.arange(0, DEPTH // PER_BYTE)[None, :]
    at = tl.max_contiguous(tl.multiple_of(at, (1, DEPTH // PER_BYTE)), (1, DEPTH // PER_BYTE))
    tile = tl.load(values + rows * (INPUTS // PER_BYTE) + at, live & (at < INPUTS // PER_BYTE), 0)
    if scales is not None:
        if LAYOUT == "fp8":
            tile = from_fp8(tile, tl.float32, NATIVE)
        elif LAYOUT == "int4":
            tile = tl.interleave(tile & 15, tile >> 4)
        levels = tl.reshape(tile.to(tl.float32), (rows.shape[0], DEPTH // SPAN, SPAN))
        first = start + tl.arange(0, DEPTH // SPAN)[None, :] * SPAN
        group, inside = rows * (INPUTS // GROUP) + first // GROUP, live & (first < INPUTS)
        if zeros is not None:
            levels -= tl.load(zeros + group, inside, 0).to(tl.float32)[:, :, None]
        elif LAYOUT == "int4":
            levels -= 8
        levels *= tl.load(scales + group, inside, 0.0).to(tl.float32)[:, :, None]
        tile = tl.reshape(levels, (rows.shape[0], DEPTH))
    return tile
