"""The experts of a few tokens, in two launches. A program holds whole rows of the weights in registers.

Neither knows its weights until the routing has ended, so the first releases the second only then. The second
prefetches nothing, which would only slow the first.
"""

import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.experts import Routing
from omnihal.platforms.ops.projection import Norm
from omnihal.platforms.ops.quantised_weight import Weight
from omnihal.platforms.triton.expert_weights import load_tile, stack_arguments
from omnihal.platforms.triton.launch import (
    await_previous,
    blocks,
    clamp,
    launch_options,
    power_of_two,
    release_next,
)
from omnihal.platforms.triton.rowwise import gate_values

_MOST_TOKENS = 4
"""Past this, enough tokens share an expert that reading it once for them all wins."""
_MOST_WEIGHTS = 32768
"""In one program."""
_OUTPUTS = 2


@triton.jit
def _gate_up(
    x: tl.tensor,
    norm: tl.tensor,
    ids: tl.tensor,
    hidden: tl.tensor,
    eps: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    INNER: tl.constexpr,
    OUTPUTS: tl.constexpr,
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
    first, pair = tl.program_id(0) * OUTPUTS, tl.program_id(1)
    lane, columns = tl.arange(0, 2 * OUTPUTS)[:, None], tl.arange(0, DEPTH)[None, :]
    gain = tl.load(norm + columns, columns < INPUTS, 0.0)
    await_previous(DEPENDENT)
    release_next(DEPENDENT)

    id = tl.load(ids + pair)
    row = tl.load(x + pair // CHOSEN * INPUTS + columns, columns < INPUTS, 0.0).to(tl.float32)
    rows = id * (2 * INNER) + first + lane // 2 + lane % 2 * INNER  # Each gate row lies beside its up row.
    live = (id >= 0) & (id < EXPERTS) & (first + lane // 2 < INNER)
    tile = load_tile(values, scales, zeros, rows, live, 0, INPUTS, DEPTH, LAYOUT, GROUP, SPAN, NATIVE)
    y = tl.sum(tile.to(tl.float32) * (row * gain.to(tl.float32)), 1)
    y *= tl.rsqrt(tl.sum(row * row, 1) / INPUTS + eps)
    gate, up = tl.split(tl.reshape(y, (OUTPUTS, 2)))
    outputs = first + tl.arange(0, OUTPUTS)
    tl.store(hidden + pair * INNER + outputs, gate_values(gate, up), outputs < INNER)


@triton.jit
def _down(
    hidden: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    PLACES: tl.constexpr,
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
    """A program gives one output of one token, from that output's row in each of the token's experts."""
    release_next(DEPENDENT)
    output, token = tl.program_id(0), tl.program_id(1)
    await_previous(DEPENDENT)

    place, columns = tl.arange(0, PLACES)[:, None], tl.arange(0, DEPTH)[None, :]
    id, share, skip = tl.full((PLACES, 1), -1, tl.int64), tl.full((PLACES, 1), 0, tl.float32), 0.0
    for at in tl.static_range(CHOSEN):  # A column that is loaded whole is loaded again for every input.
        id = tl.where(place == at, tl.load(ids + token * CHOSEN + at), id)
        share = tl.where(place == at, tl.load(shares + token * CHOSEN + at), share)
    live, rows = (id >= 0) & (id < EXPERTS), id * WIDTH + output
    inputs = tl.load(hidden + (token * CHOSEN + place) * INPUTS + columns, live & (columns < INPUTS), 0.0)
    if residual is not None:
        skip = tl.load(residual + token * WIDTH + output).to(tl.float32)
    tile = load_tile(values, scales, zeros, rows, live, 0, INPUTS, DEPTH, LAYOUT, GROUP, SPAN, NATIVE)
    y = tl.sum(tl.sum(tile.to(tl.float32) * inputs.to(tl.float32) * tl.where(live, share, 0.0), 0), 0)
    tl.store(out + token * WIDTH + output, y + skip)


def suits(tokens: int, chosen: int, width: int, inner: int) -> bool:
    weights = max(2 * _OUTPUTS * power_of_two(width), power_of_two(chosen) * power_of_two(inner))
    return tokens <= _MOST_TOKENS and weights <= _MOST_WEIGHTS


def experts_matvec(
    x: Tensor,
    norm: Norm,
    routing: Routing,
    gate_up: Weight,
    down: Weight,
    residual: Tensor | None,
    dependent: bool,
) -> Tensor:
    """Every tensor is contiguous."""
    (tokens, width), chosen, inner = x.shape, routing.ids.shape[1], down.shape[1]
    count, places = down.shape[0] // width, power_of_two(chosen)
    hidden, out = x.new_empty(tokens * chosen, inner), x.new_empty(tokens, width)
    depth = power_of_two(width)
    _gate_up[blocks(inner, _OUTPUTS), tokens * chosen](
        x, norm.weight, routing.ids, hidden, float(norm.eps), count, chosen, inner, _OUTPUTS,
        **stack_arguments(gate_up, depth), num_warps=clamp(depth // 512, 1, 16), **launch_options(dependent),
    )  # fmt: skip
    depth = power_of_two(inner)
    _down[width, tokens](
        hidden, *routing, residual, out, count, chosen, width, places, **stack_arguments(down, depth),
        num_warps=clamp(places * depth // 2048, 1, 16), **launch_options(dependent),
    )  # fmt: skip
    return out
