"""The `route` op, and the sort that brings each expert's tokens together."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.experts import RouteSpec
from omnihal.platforms.ops.op import bucket
from omnihal.platforms.triton.launch import (
    await_previous,
    clamp,
    dense_rows,
    launch_options,
    power_of_two,
    release_next,
)

_MOST_EXPERTS = 512


@triton.jit
def _route(
    logits: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    stride: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """An expert's place is the count of those that beat it, which needs no round for each place."""
    release_next(DEPENDENT)
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_previous(DEPENDENT)
    own = _logits(logits + token * stride, expert, EXPERTS)
    place = tl.full((BLOCK,), 0, tl.int32)
    for start in range(0, EXPERTS, PIECE):
        rival = start + tl.arange(0, PIECE)[:, None]
        theirs = _logits(logits + token * stride, rival, EXPERTS)
        beats = (theirs > own[None, :]) | ((theirs == own[None, :]) & (rival < expert[None, :]))
        place += tl.sum(beats.to(tl.int32), 0)
    odds = tl.exp(own - tl.max(own, 0))
    if RENORMALISE:
        odds = tl.where(place < CHOSEN, odds, 0.0)
    tl.store(ids + token * CHOSEN + place, expert, place < CHOSEN)
    tl.store(shares + token * CHOSEN + place, odds / tl.sum(odds, 0), place < CHOSEN)


@triton.jit
def _logits(row: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """NaN ranks last, so that every place is filled whatever the row holds."""
    logits = tl.load(row + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    return tl.where(logits == logits, logits, float("-inf"))


def route(logits: Tensor, ids: Tensor, renormalise: bool, *, dependent: bool) -> Tensor:
    logits, (tokens, count) = dense_rows(logits), logits.shape
    shares, block = logits.new_empty(ids.shape, dtype=torch.float32), power_of_two(count)
    _route[(tokens,)](
        logits, ids, shares, logits.stride(0), count, ids.shape[1], renormalise, block,
        min(block, 16384 // block), num_warps=clamp(block // 16, 1, 8), **launch_options(dependent),
    )  # fmt: skip
    return shares


def route_declines(spec: RouteSpec) -> str | None:
    return f"takes at most {_MOST_EXPERTS} experts" if spec.experts > _MOST_EXPERTS else None


@triton.jit(do_not_specialize=["pairs"])
def _sort(
    ids: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program lists one expert's pairs, after those of all lower ids. It needs no atomics."""
    release_next(DEPENDENT)
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    await_previous(DEPENDENT)
    lower = tl.full((BLOCK,), 0, tl.int32)
    for start in range(0, pairs, BLOCK):
        id = tl.load(ids + start + lane, start + lane < pairs, -1)
        lower += ((id >= 0) & (id < expert)).to(tl.int32)
    first, count = tl.sum(lower, 0), tl.full((), 0, tl.int32)
    for start in range(0, pairs, BLOCK):
        own = tl.load(ids + start + lane, start + lane < pairs, -1) == expert
        tl.store(order + first + count + tl.cumsum(own.to(tl.int32), 0) - 1, start + lane, own)
        count += tl.sum(own.to(tl.int32), 0)
    tl.store(counts + expert, count)


def sort_by_expert(ids: Tensor, count: int, dependent: bool) -> tuple[Tensor, Tensor]:
    """The indices into flat `ids` of each expert in turn, and how many each expert has."""
    order, counts = (ids.new_empty(size, dtype=torch.int32) for size in (ids.numel(), count))
    block, warps = (512, 4) if bucket(len(ids)) <= 256 else (4096, 8)
    _sort[(count,)](ids, order, counts, ids.numel(), block, num_warps=warps, **launch_options(dependent))
    return order, counts
