"""A tiled matrix product with bias, gating and residual, whose rows may be a convolution's windows."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.op import bucket
from omnihal.platforms.triton.launch import (
    await_previous,
    blocks,
    clamp,
    launch_options,
    power_of_two,
    prefetch,
    release_next,
)
from omnihal.platforms.triton.rowwise import gate_values


class Tile(NamedTuple):
    tokens: int
    rows: int
    """Rows of the weight: two for each output when gated."""
    depth: int
    warps: int
    stages: int
    lines: int = 0
    """How many 128-byte lines of each weight row to fetch while earlier kernels run."""


@triton.jit(do_not_specialize=["tokens", "time"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    time: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    DILATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    LINES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    release_next(DEPENDENT)
    DEPTH: tl.constexpr = TAPS * INPUTS
    OUTPUTS: tl.constexpr = BLOCK_ROWS // (1 + GATED)
    ACROSS: tl.constexpr = (WIDTH + OUTPUTS - 1) // OUTPUTS
    first = tl.program_id(0) % ACROSS * OUTPUTS
    token = (tl.program_id(0) // ACROSS * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    lanes = tl.arange(0, BLOCK_ROWS)
    if GATED:  # Each gate row lies beside its up row.
        rows = tl.minimum(first + lanes // 2, WIDTH - 1) + lanes % 2 * WIDTH
    else:
        rows = tl.minimum(first + lanes, WIDTH - 1)
    weight_rows = weight + rows.to(tl.int64)[None, :] * DEPTH
    if DEPENDENT and LINES > 0:  # noqa: SIM102 (the outer test is settled at compile time)
        if tl.program_id(0) < ACROSS:
            LINE: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth
            prefetch(weight_rows + tl.minimum(tl.arange(0, LINES) * LINE, DEPTH - 1)[:, None])
    if bias is not None:
        offset = tl.load(bias + rows)
    source = token
    if TAPS > 1:  # Each batch item's history lies before its inputs.
        source += token // time * ((TAPS - 1) * DILATION)
    x_rows = x + source.to(tl.int64) * x_stride
    await_previous(DEPENDENT)

    y = tl.full((BLOCK_TOKENS, BLOCK_ROWS), 0, tl.float32)
    for step in range((DEPTH + BLOCK_DEPTH - 1) // BLOCK_DEPTH):
        depth = step * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
        at = depth
        if DILATION > 1:
            at += depth // INPUTS * ((DILATION - 1) * INPUTS)
        if DEPTH % BLOCK_DEPTH == 0:
            left = tl.load(x_rows + at[None, :], token < tokens, 0.0)
            right = tl.load(weight_rows + depth[:, None])
        else:
            left = tl.load(x_rows + at[None, :], (token < tokens) & (depth < DEPTH)[None, :], 0.0)
            right = tl.load(weight_rows + depth[:, None], (depth < DEPTH)[:, None], 0.0)
        y = tl.dot(left, right, y, input_precision="ieee")

    if bias is not None:
        y += offset[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(y, (BLOCK_TOKENS, OUTPUTS, 2)))
        y = gate_values(gate, up)
    outputs = (first + tl.arange(0, OUTPUTS))[None, :]
    wanted = (token < tokens) & (outputs < WIDTH)
    if residual is not None:
        y += tl.load(residual + token.to(tl.int64) * residual_stride + outputs, wanted, 0.0)
    tl.store(out + token.to(tl.int64) * WIDTH + outputs, y, wanted)


@functools.cache
def _tile(tokens: int, outputs: int, depth: int, itemsize: int) -> Tile:
    """The largest tile that still gives about every multiprocessor a program."""
    sizes = ((128, 128), (128, 64), (64, 64), (64, 32), (32, 64), (32, 32), (16, 64), (16, 32), (16, 16))
    for height, rows in sizes[2 if itemsize == 4 else 0 :]:
        fits = height <= max(tokens, 16) and rows <= max(power_of_two(outputs), 16)
        if fits and blocks(tokens, height) * blocks(outputs, rows) >= 96:
            break
    if itemsize == 4:
        return Tile(height, rows, 32, 4, 3)
    step = clamp(
        power_of_two(depth) // 2, 16, 256 if height + rows <= 48 else 128 if height + rows <= 96 else 64
    )
    stages = 3 if height + rows > 192 else 4
    lines = min(power_of_two(blocks(depth, 64)), 32) if tokens <= 256 else 0
    return Tile(height, rows, step, 8 if height * rows > 8192 else 4, stages, lines)


def matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    dependent: bool,
    *,
    gated: bool = False,
    dilation: int = 1,
) -> Tensor:
    """[batch x time, width] from x [batch, history + time, inputs] and weight [outputs, taps, inputs].

    The rows of `x` are evenly spaced, and with several taps contiguous. `residual` is shaped as the result.
    """
    outputs, taps, inputs = weight.shape
    time = x.shape[1] - (taps - 1) * dilation
    tokens, width = x.shape[0] * time, outputs // (1 + gated)
    tile = _tile(bucket(tokens), outputs, taps * inputs, x.element_size())
    out = x.new_empty(tokens, width)
    _matmul[(blocks(tokens, tile.tokens) * blocks(outputs, tile.rows),)](
        x, weight, bias, residual, out, tokens, time,
        inputs if x.is_contiguous() else x.stride(1), 0 if residual is None else residual.stride(0),
        width, taps, inputs, dilation if taps > 1 else 1, int(gated),
        tile.tokens, tile.rows, tile.depth, tile.lines,
        num_warps=tile.warps, num_stages=tile.stages, **launch_options(dependent),
    )  # fmt: skip
    return out
