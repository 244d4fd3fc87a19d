"""A projection of one or two tokens. A program holds whole rows of the weight in registers.

Under dependent launch those rows arrive while earlier kernels still run, which keeps the memory busy
through attention and sampling. The weight is unquantised, or FP8 with a scale for each row.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.projection import Norm, gain_and_eps
from omnihal.platforms.ops.quantised_weight import Weight
from omnihal.platforms.triton.chip import chip_of
from omnihal.platforms.triton.float8 import from_fp8, values_and_scales
from omnihal.platforms.triton.launch import (
    await_previous,
    blocks,
    clamp,
    launch_options,
    power_of_two,
    release_next,
    settled,
)
from omnihal.platforms.triton.matmul import weight_row
from omnihal.platforms.triton.quantised_tiles import fp8_tile
from omnihal.platforms.triton.rowwise import gate_values


@triton.jit
def _product(
    x: tl.tensor,
    tile: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    eps: tl.tensor,
    INPUTS: tl.constexpr,
    NORM: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    x = x.to(tl.float32)
    if NORM:  # The norm's factor is applied last, so that the product does not wait for it.
        y = tl.sum(tile.to(tl.float32) * (x * gain), 1)
        y *= tl.rsqrt(tl.sum(x * x, 1) / INPUTS + eps)
    else:
        y = tl.sum(tile.to(tl.float32) * x, 1)
    y = y * scale + offset
    if GATED:
        gate, up = tl.split(tl.reshape(y, (tile.shape[0] // 2, 2)))
        y = gate_values(gate, up)
    return y


@triton.jit
def _matvec(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """With `EARLY`, FP8 is unpacked and takes the gain while earlier kernels still run."""
    release_next(DEPENDENT)
    first = tl.program_id(0) * OUTPUTS
    outputs = first + tl.arange(0, OUTPUTS)
    rows = weight_row(first, tl.arange(0, OUTPUTS * (1 + GATED)), WIDTH, GATED)
    columns = tl.arange(0, BLOCK)[None, :]
    inside, wanted = columns < INPUTS, outputs < WIDTH
    at = rows.to(tl.int64)[:, None] * INPUTS + columns
    tile = tl.load(weight + at, inside, 0, eviction_policy="evict_first")
    scale, gain, offset, one_skip, two_skip = 1.0, 1.0, 0.0, 0.0, 0.0
    if scales is not None:
        scale = tl.load(scales + rows).to(tl.float32)
    if norm is not None:
        gain = tl.load(norm + columns, inside, 0.0)
    if bias is not None:
        offset = tl.load(bias + rows)
    if EARLY:
        tile, gain = settled(from_fp8(tile, tl.float32, NATIVE_FP8) * gain), 1.0
    await_previous(DEPENDENT)

    # No load moves above a reduction's barrier, so all of them come first and share one trip to memory.
    one = tl.load(x + columns, inside, 0.0)
    if TOKENS == 2:
        two = tl.load(x + x_stride + columns, inside, 0.0)
    if residual is not None:
        one_skip = tl.load(residual + outputs, wanted, 0.0)
        if TOKENS == 2:
            two_skip = tl.load(residual + residual_stride + outputs, wanted, 0.0)
    if scales is not None and not EARLY:
        tile = from_fp8(tile, tl.float16, NATIVE_FP8)
    y = _product(one, tile, scale, gain, offset, eps, INPUTS, norm is not None, GATED)
    tl.store(out + outputs, y + one_skip, wanted)
    if TOKENS == 2:
        y = _product(two, tile, scale, gain, offset, eps, INPUTS, norm is not None, GATED)
        tl.store(out + WIDTH + outputs, y + two_skip, wanted)


@functools.cache
def _tile(outputs: int, inputs: int, itemsize: int) -> tuple[int, int]:
    """Weight rows and warps for a program, fitted to whole decode steps on an H100."""
    if itemsize == 1:
        return fp8_tile(outputs, inputs)
    row_bytes = power_of_two(inputs) * itemsize
    if row_bytes < 2048:
        return 4, 1
    if row_bytes <= 4096 and outputs <= 2048:  # A lone warp reduces without a barrier.
        return (1 if outputs <= 1024 else 2), 1
    return clamp(65536 // row_bytes, 1, 4), clamp(row_bytes // 2048, 2, 16)


def matvec(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: Tensor | None,
    dependent: bool,
) -> Tensor:
    tokens, (outputs, inputs) = x.shape[0], weight.shape
    values, scales = values_and_scales(weight)
    rows, warps = _tile(outputs, inputs, values.element_size())
    width, each = (outputs // 2, max(rows // 2, 1)) if gated else (outputs, rows)
    out = x.new_empty(tokens, width)
    early = dependent and scales is not None and rows * power_of_two(inputs) <= 128 * 32 * warps  # Registers.
    gain, eps = gain_and_eps(norm)
    strides = (0, 0) if tokens == 1 else (x.stride(0), 0 if residual is None else residual.stride(0))
    _matvec[(blocks(width, each),)](
        x, values, scales, bias, gain, residual, out, *strides, eps,
        tokens, width, inputs, int(gated), each, power_of_two(inputs), early,
        chip_of(x.device).converts_fp8, num_warps=warps, **launch_options(dependent),
    )  # fmt: skip
    return out
