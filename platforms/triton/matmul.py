"""A tiled 16-bit matrix product with bias, gating and residual, whose rows may be a convolution's windows."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.op import LARGEST_BUCKET, bucket
from omnihal.platforms.triton.chip import MULTIPROCESSORS, chip_of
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

_PREFETCH_BYTES = 8 << 20
"""How much of the weight to ask for while earlier kernels run. More slows those kernels down."""


class Tile(NamedTuple):
    tokens: int
    rows: int
    """Rows of the weight: two for each output when gated."""
    depth: int
    stages: int
    warps: int = 4


@triton.jit
def weight_row(first: tl.tensor, lane: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """When gated, each gate row lies beside its up row. Lanes past the end repeat the last output."""
    return tl.minimum(first + lane // (1 + GATED), WIDTH - 1) + lane % (1 + GATED) * WIDTH


@triton.jit(do_not_specialize=["tokens", "time", "steps"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    time: tl.tensor,
    steps: tl.tensor,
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
    AHEAD: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`AHEAD` is the bytes of each weight row to prefetch."""
    release_next(DEPENDENT)
    DEPTH: tl.constexpr = TAPS * INPUTS
    OUTPUTS: tl.constexpr = BLOCK_ROWS // (1 + GATED)
    ACROSS: tl.constexpr = (WIDTH + OUTPUTS - 1) // OUTPUTS
    # Up to 8 blocks of tokens take each piece of the weight together, so it comes from memory once.
    band, place = tl.program_id(0) // (8 * ACROSS) * 8, tl.program_id(0) % (8 * ACROSS)
    height = tl.minimum(tl.num_programs(0) // ACROSS - band, 8)
    first, token_block = place // height * OUTPUTS, band + place % height
    token = (token_block * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    rows = weight_row(first, tl.arange(0, BLOCK_ROWS), WIDTH, GATED)
    weight_rows = weight + rows.to(tl.int64)[None, :] * DEPTH
    if DEPENDENT and AHEAD > 0:  # noqa: SIM102 (the outer test is settled at compile time)
        if token_block == 0:
            PIECES: tl.constexpr = 128 // BLOCK_ROWS  # One request from each thread.
            piece = tl.arange(0, 128)
            start = weight_row(first, piece // PIECES, WIDTH, GATED).to(tl.int64) * DEPTH
            prefetch(weight + start + piece % PIECES * (AHEAD // PIECES // 2), AHEAD // PIECES)
    if bias is not None:
        offset = tl.load(bias + rows)
    source = token
    if TAPS > 1:  # Each batch item's history lies before its inputs.
        source += token // time * ((TAPS - 1) * DILATION)
    x_rows = x + source.to(tl.int64) * x_stride
    await_previous(DEPENDENT)

    y = tl.full((BLOCK_TOKENS, BLOCK_ROWS), 0, tl.float32)
    for step in range(steps):  # A constant count would be unrolled, into code that is slow to fetch.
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
        y = tl.dot(left, right, y)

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
def _tile(tokens: int, outputs: int, depth: int, memory: int) -> Tile:
    """Fitted to whole decode steps and codec chunks on an H100.

    Most tiles are 64 tokens high even for fewer, because Hopper's faster matrix instructions need that many.
    """
    if tokens <= 8 and outputs * depth >= 16 << 20 and memory >= 200 << 10:  # It only waits on the weight.
        if outputs > 64 * MULTIPROCESSORS:
            return Tile(16, 64, 128, 4)
        return Tile(16, 64, 256, 6) if outputs > 32 * MULTIPROCESSORS else Tile(16, 32, 512, 5)
    half_depth = max(power_of_two(depth) // 2, 32)
    rows = 128 if -outputs % 128 < 64 else clamp(power_of_two(outputs), 16, 64)
    if tokens == LARGEST_BUCKET and outputs % 128 and memory >= 3 * 2 * 64 * (256 + rows):  # Long and narrow.
        return Tile(256, rows, min(half_depth, 64), 3, warps=8) if rows > 16 else Tile(256, rows, 32, 4)
    if tokens > 64 and blocks(tokens, 64) * blocks(outputs, 128) > MULTIPROCESSORS:
        four_stages = rows < 128 and memory >= 4 * 2 * 64 * (128 + rows)
        return Tile(128, rows, min(half_depth, 64), 4 if four_stages else 3)
    # One program for each multiprocessor. Filling its shared memory keeps the most weights in flight, and
    # keeps programs that start early from crowding onto the few multiprocessors that are free.
    rows = 16
    while rows < min(outputs, 128) and blocks(tokens, 64) * blocks(outputs, rows) > MULTIPROCESSORS:
        rows *= 2
    room = memory // (2 * (64 + rows))
    step = min(half_depth, next((size for size in (256, 128, 64) if 3 * size <= room), 32))
    return Tile(64, rows, step, clamp(min(room // step, blocks(depth, step) + 1), 3, 6))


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
    tile = _tile(bucket(tokens), outputs, taps * inputs, min(chip_of(x.device).shared_bytes, 200 << 10))
    row_bytes = 2 * taps * inputs
    aligned = row_bytes % 16 == 0 and weight.data_ptr() % 16 == 0
    ahead = min(row_bytes, _PREFETCH_BYTES // outputs) // 128 * 128 if aligned else 0
    out = x.new_empty(tokens, width)
    _matmul[(blocks(tokens, tile.tokens) * blocks(outputs, tile.rows),)](
        x, weight, bias, residual, out, tokens, time, blocks(taps * inputs, tile.depth),
        inputs if x.is_contiguous() else x.stride(1), 0 if residual is None else residual.stride(0),
        width, taps, inputs, dilation if taps > 1 else 1, int(gated),
        tile.tokens, tile.rows, tile.depth, ahead,
        num_stages=tile.stages, num_warps=tile.warps, **launch_options(dependent),
    )  # fmt: skip
    return out
