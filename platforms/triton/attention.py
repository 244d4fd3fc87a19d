"""The `paged_attention` and `self_attention` ops: their tiles and grids."""

import functools
import math
from typing import NamedTuple

from torch import Tensor

from omnihal.platforms.ops.op import bucket
from omnihal.platforms.ops.paged_batch import HeadNorms, KVCache, PagedBatch, Rope
from omnihal.platforms.triton.attention_splits import MOST_SPLITS, empty_partials, merge
from omnihal.platforms.triton.attention_tiles import attend
from omnihal.platforms.triton.launch import blocks, clamp, launch_options, power_of_two, shared_bytes
from omnihal.platforms.triton.rope import (
    empty_queries,
    pack_slices,
    rope_store,
    rope_store_declines,
    rotation_arguments,
)

_NO_ROTATION = (None, None, None, 0.0, 0, None, None, None)
_MOST_NEW_HEADS = 32
_PROGRAMS = 256
"""Splitting a context stops at this many programs."""
_WIDE_PROGRAMS = 128
"""The fewest programs for which the widest tile pays."""


class Plan(NamedTuple):
    queries: int
    """Query heads in a program, over all its rows."""
    keys: int
    stages: int
    shortest_split: int
    """A context that cannot pass this many tokens is not worth a merge."""
    many_rows: bool = False
    warps: int = 4


@functools.cache
def _plan(sequences: int, rows: int, heads: int, group: int, dim: int, itemsize: int, memory: int) -> Plan:
    head_bytes = max(power_of_two(dim), 16) * itemsize
    keys = clamp(16384 // head_bytes, 16, 64)
    if itemsize == 4:  # Without matrix units a large tile spills, and takes long to compile.
        return Plan(clamp(power_of_two(rows * group), 16, 32), min(keys, 32), 2, 256)
    if rows * group > 16:
        fills_the_chip = rows * group >= 128 and sequences * rows * heads >= 128 * _WIDE_PROGRAMS
        if fills_the_chip and (128 + 3 * 2 * 128) * head_bytes <= memory:  # Queries, and 3 stages of K and V.
            return Plan(128, 128, 3, 2048, many_rows=True, warps=8)
        return Plan(64, keys, 3 if (64 + 3 * 2 * keys) * head_bytes <= memory else 2, 2048, many_rows=True)
    # A small batch waits on latency, and a small program leaves room for the next kernels' weights.
    return Plan(16, min(keys, 32) if sequences <= 2 else keys, 2, 128)


def _plan_for(q: Tensor, cache: KVCache, batch: PagedBatch) -> Plan:
    (tokens, heads, dim), sequences = q.shape, batch.table.shape[0]
    group = heads // cache.keys.shape[2]
    buckets = bucket(sequences), bucket(tokens // sequences)
    return _plan(*buckets, heads, group, dim, q.element_size(), shared_bytes(q.device))


def _attend(
    q: Tensor,
    cache: KVCache,
    batch: PagedBatch,
    dependent: bool,
    rotation: tuple[object, ...] = _NO_ROTATION,
    slices: int = 0,
    new_heads: int = 0,
) -> Tensor:
    """With a rotation, the kernel first fills `q` and the cache."""
    plan = _plan_for(q, cache, batch)
    (tokens, heads, dim), (sequences, width) = q.shape, batch.table.shape
    page_size, kv_heads = cache.keys.shape[1:3]
    rows = tokens // sequences
    grid = (sequences * blocks(rows * heads // kv_heads, plan.queries), kv_heads)
    reach = width * page_size if cache.window is None else min(width * page_size, cache.window + rows - 1)
    splits = 1
    if reach > plan.shortest_split:
        splits = clamp(_PROGRAMS // math.prod(grid), 1, min(blocks(reach, plan.keys), MOST_SPLITS))
    out, partials = q.new_empty(tokens, heads * dim), empty_partials(q, splits)
    table = batch.table if batch.table.stride(1) == 1 else batch.table.contiguous()
    visible = None if batch.visible is None else batch.visible.contiguous()
    attend[(*grid, splits)](
        *rotation, q, cache.keys, cache.values, table, batch.lengths.contiguous(), visible, out, *partials,
        rows, table.stride(0),
        heads, kv_heads, dim, max(power_of_two(dim), 16), slices, page_size, cache.window,
        dim**-0.5 * math.log2(math.e), new_heads, plan.queries, plan.keys, plan.many_rows,
        num_warps=plan.warps, num_stages=plan.stages, **launch_options(dependent),
    )  # fmt: skip
    if splits > 1:
        merge(*partials, out, splits, dependent)
    return out


def paged_attention(q: Tensor, cache: KVCache, batch: PagedBatch, *, dependent: bool) -> Tensor:
    return _attend(q.contiguous(), cache, batch, dependent)


def self_attention(
    qkv: Tensor, norms: HeadNorms | None, rope: Rope, cache: KVCache, batch: PagedBatch, *, dependent: bool
) -> Tensor:
    """One kernel where a program can rotate all the new keys that it reads, and otherwise two."""
    q = empty_queries(qkv, cache)
    plan = _plan_for(q, cache, batch)
    rows, group = bucket(q.shape[0] // batch.table.shape[0]), q.shape[1] // cache.keys.shape[2]
    new_heads = power_of_two(rows * (group + 2))
    if rows * group > plan.queries or new_heads > _MOST_NEW_HEADS:
        return _attend(
            rope_store(qkv, norms, rope, cache, batch, dependent=dependent), cache, batch, dependent
        )
    rotation = rotation_arguments(qkv, norms, rope, batch)
    return _attend(q, cache, batch, dependent, rotation, pack_slices(rope.slices), new_heads)


paged_attention_declines = self_attention_declines = rope_store_declines
