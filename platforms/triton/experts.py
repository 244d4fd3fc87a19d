"""The `experts` op. For more than a few tokens, it multiplies blocks of tokens that share an expert.

The grid has room for the most blocks that any routing can need, so the host never reads the ids.
"""

import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.experts import ExpertsSpec, Routing
from omnihal.platforms.ops.op import bucket
from omnihal.platforms.ops.projection import Norm
from omnihal.platforms.ops.quantised_weight import Weight
from omnihal.platforms.triton.chip import chip_of
from omnihal.platforms.triton.expert_weights import load_tile, stack_arguments
from omnihal.platforms.triton.experts_matvec import experts_matvec, suits
from omnihal.platforms.triton.launch import (
    await_previous,
    blocks,
    clamp,
    launch_options,
    power_of_two,
    release_next,
)
from omnihal.platforms.triton.matmul import Tile
from omnihal.platforms.triton.routing import sort_by_expert
from omnihal.platforms.triton.rowwise import WIDEST_ROW, gate_values, rms_norm


@triton.jit(do_not_specialize=["steps"])
def _multiply_blocks(
    x: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`out` has a row for each pair of a token and an expert. A row of `x` serves `PAIRS_PER_ROW` of them."""
    release_next(DEPENDENT)
    OUTPUTS: tl.constexpr = BLOCK_ROWS // (1 + GATED)
    ACROSS: tl.constexpr = (WIDTH + OUTPUTS - 1) // OUTPUTS
    block, first = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * OUTPUTS
    each = tl.arange(0, BLOCK_EXPERTS)
    await_previous(DEPENDENT)

    count = tl.load(counts + each, each < EXPERTS, 0)
    heights = (count + BLOCK_TOKENS - 1) // BLOCK_TOKENS
    earlier = tl.cumsum(heights, 0) <= block
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    place = (block - tl.sum(tl.where(earlier, heights, 0), 0)) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    filled = place < tl.load(counts + expert)
    pairs = tl.load(order + tl.sum(tl.where(earlier, count, 0), 0) + place, filled, 0).to(tl.int64)[:, None]

    lane = tl.arange(0, BLOCK_ROWS)[:, None]  # When gated, each gate row lies beside its up row.
    rows = (expert.to(tl.int64) * (1 + GATED) + lane % (1 + GATED)) * WIDTH + first + lane // (1 + GATED)
    live = first + lane // (1 + GATED) < WIDTH
    x_rows = x + pairs // PAIRS_PER_ROW * INPUTS
    y = tl.full((BLOCK_TOKENS, BLOCK_ROWS), 0, tl.float32)
    for step in range(steps):
        start = step * DEPTH
        at = start + tl.arange(0, DEPTH)[None, :]
        left = tl.load(x_rows + at, filled[:, None] & (at < INPUTS), 0.0)
        tile = load_tile(values, scales, zeros, rows, live, start, INPUTS, DEPTH, LAYOUT, GROUP, SPAN, NATIVE)
        y = tl.dot(left, tl.trans(tile.to(left.dtype)), y, input_precision="ieee")

    if GATED:
        gate, up = tl.split(tl.reshape(y, (BLOCK_TOKENS, OUTPUTS, 2)))
        y = gate_values(gate, up)
    outputs = (first + tl.arange(0, OUTPUTS))[None, :]
    tl.store(out + pairs * WIDTH + outputs, y, filled[:, None] & (outputs < WIDTH))


@triton.jit
def _mix(
    results: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    release_next(DEPENDENT)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_previous(DEPENDENT)
    total = tl.full((BLOCK,), 0, tl.float32)
    for place in tl.static_range(CHOSEN):
        pair = token * CHOSEN + place
        id = tl.load(ids + pair)
        live = (id >= 0) & (id < EXPERTS)
        part = tl.load(results + pair * WIDTH + columns, live & (columns < WIDTH), 0.0)
        total += part.to(tl.float32) * tl.load(shares + pair, live, 0.0)
    if residual is not None:
        total += tl.load(residual + token * WIDTH + columns, columns < WIDTH, 0.0)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def _tile(tokens_each: int, itemsize: int, memory: int) -> Tile:
    """A block holds about twice an expert's average tokens, so that most weights are read once."""
    if itemsize > 2:
        return Tile(16 if tokens_each <= 16 else 64, 32, 32, 2)
    if tokens_each <= 16:
        tile = Tile(16 if tokens_each <= 8 else 32, 64, 128, 4)
    else:
        tile = Tile(64, 128, 64, 4) if tokens_each <= 64 else Tile(128, 128, 64, 3, warps=8)
    room = memory // (2 * (tile.tokens + tile.rows) * tile.depth) - 1
    return tile._replace(stages=clamp(room, 2, tile.stages))


def _multiply(
    x: Tensor, stack: Weight, order: Tensor, counts: Tensor, tile: Tile, gated: bool, dependent: bool
) -> Tensor:
    pairs, count = len(order), len(counts)
    outputs, inputs = stack.shape[0] // count, stack.shape[1]
    out = x.new_empty(pairs, outputs // (1 + gated))
    _multiply_blocks[(min(pairs, pairs // tile.tokens + count) * blocks(outputs, tile.rows),)](
        x, order, counts, out, blocks(inputs, tile.depth), count, pairs // len(x), out.shape[1], int(gated),
        power_of_two(count), tile.tokens, tile.rows, **stack_arguments(stack, tile.depth),
        num_stages=tile.stages, num_warps=tile.warps, **launch_options(dependent),
    )  # fmt: skip
    return out


def experts(
    x: Tensor,
    norm: Norm,
    routing: Routing,
    gate_up: Weight,
    down: Weight,
    residual: Tensor | None,
    *,
    dependent: bool,
) -> Tensor:
    x, norm = x.contiguous(), Norm(norm.weight.contiguous(), norm.eps)
    routing = Routing(routing.ids.contiguous(), routing.shares.contiguous())
    residual = None if residual is None else residual.contiguous()
    (tokens, width), chosen = x.shape, routing.ids.shape[1]
    if suits(tokens, chosen, width, down.shape[1]):
        return experts_matvec(x, norm, routing, gate_up, down, residual, dependent)
    count = down.shape[0] // width
    tile = _tile(bucket(tokens) * chosen // count, x.element_size(), chip_of(x.device).shared_bytes)
    order, counts = sort_by_expert(routing.ids, count, dependent)
    hidden = _multiply(rms_norm(x, *norm, dependent=dependent), gate_up, order, counts, tile, True, dependent)
    results, out = _multiply(hidden, down, order, counts, tile, False, dependent), x.new_empty(tokens, width)
    _mix[tokens, blocks(width, 1024)](
        results, *routing, residual, out, count, chosen, width, 1024, **launch_options(dependent)
    )
    return out


def experts_declines(spec: ExpertsSpec, matrix_units: bool = True) -> str | None:
    if not (matrix_units or suits(spec.tokens, spec.chosen, spec.width, spec.inner)):
        return "uses no matrix units on this card, and so takes only a few tokens"
    return f"takes rows of at most {WIDEST_ROW}" if spec.width > WIDEST_ROW else None
