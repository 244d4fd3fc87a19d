"""Shares one context among several programs, and merges what they find.

Split s of n takes the key tiles s, s + n, ..., so the work follows the length under a fixed grid. The
partial results live in a tensor made for the call. Nothing lasts between calls, so graphs that share a
pool, and engines that share a process, cannot disturb one another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.triton.launch import await_previous, launch_options, power_of_two, release_next

MOST_SPLITS = 32


@triton.jit
def store_result(
    out: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """`row` (token x heads + head), `live`, `peak` and `mass` are columns. Grid axis 2 is the split."""
    dims = tl.arange(0, total.shape[1])[None, :]
    result = total / tl.where(mass == 0, 1.0, mass)
    if tl.num_programs(2) == 1:
        tl.store(out + row * DIM + dims, result, live & (dims < DIM))
    else:
        part = row * tl.num_programs(2) + tl.program_id(2)
        tl.store(partials + part * DIM + dims, result, live & (dims < DIM))
        tl.store(log_masses + part, peak + tl.log2(mass), live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partials: tl.tensor,
    log_masses: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    release_next(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, BLOCK_SPLITS)[:, None]
    dims = (tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM))[None, :]
    part, inside = row * splits + split, (split < splits) & (dims < DIM)
    await_previous(DEPENDENT)
    log_mass = tl.load(log_masses + part, split < splits, -float("inf"))
    results = tl.load(partials + part * DIM + dims, inside, 0.0)
    share = tl.exp2(log_mass - tl.max(log_mass, 0)[None, :])
    merged = tl.sum(results * share, 0) / tl.sum(share, 0)
    tl.store(out + row * DIM + dims, merged[None, :], dims < DIM)


def empty_partials(q: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    """Each split's result, and the base-2 logarithm of its softmax mass. A single split uses neither."""
    parts = q.shape[0] * q.shape[1] * splits if splits > 1 else 1
    return q.new_empty(parts, q.shape[2], dtype=torch.float32), q.new_empty(parts, dtype=torch.float32)


def merge(partials: Tensor, log_masses: Tensor, out: Tensor, splits: int, dependent: bool) -> None:
    parts, dim = partials.shape
    block = min(power_of_two(dim), 32)  # One warp's share, so that the reductions need no barrier.
    _merge[parts // splits, power_of_two(dim) // block](
        partials, log_masses, out, splits, dim, block, MOST_SPLITS, num_warps=1, **launch_options(dependent)
    )
