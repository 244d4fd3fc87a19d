"""The ops that attend over KV pages: their tiles and grids."""

import functools
import math
from typing import Any, NamedTuple

from torch import Tensor

from omnihal.platforms.ops.op import bucket
from omnihal.platforms.ops.paged_batch import HeadNorms, KVCache, PackedBatch, PagedBatch, Rope
from omnihal.platforms.triton.attention_splits import MOST_SPLITS, empty_partials, merge
from omnihal.platforms.triton.attention_tiles import attend
from omnihal.platforms.triton.chip import chip_of
from omnihal.platforms.triton.launch import blocks, clamp, dense_rows, launch_options, power_of_two
from omnihal.platforms.triton.rope import (
    empty_queries,
    pack_slices,
    rope_store,
    rope_store_declines,
    rotation_arguments,
)

_NO_ROTATION = (None, None, None, 0.0, 0, None, None, None, False)
_MOST_NEW_HEADS = 32
_USUAL_SINGLES = 128
_PROGRAMS = 256
"""Splitting a context stops at this many programs."""
_WIDE_PROGRAMS = 128
"""Programs of many rows that fill the chip."""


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
    if sequences <= 4:  # They wait on latency, and a small program leaves room for the next kernels' weights.
        return Plan(16, min(keys, 32), 2, 128)
    if sequences <= 128:  # The longest context decides, so each program keeps many keys in flight.
        return Plan(16, keys, 3 if sequences <= 64 and 3 * 2 * keys * head_bytes < memory else 2, 128)
    return Plan(16, min(keys, 32), 2, 128, warps=1)  # Many small programs keep the memory busy.


def _plan_for(q: Tensor, cache: KVCache, sequences: int, rows: int) -> Plan:
    _, heads, dim = q.shape
    group, chip = heads // cache.keys.shape[2], chip_of(q.device)
    plan = _plan(bucket(sequences), bucket(rows), heads, group, dim, q.element_size(), chip.shared_bytes)
    if chip.few_registers:  # More keys, or fewer warps, spill hundreds of registers in the inner loop.
        return plan._replace(keys=16, warps=max(plan.warps, 4))
    return plan


def _launch(
    plan: Plan,
    grid: tuple[int, int],
    q: Tensor,
    cache: KVCache,
    layout: tuple[Tensor, Tensor, Tensor | None, Tensor | None, int],
    results: tuple[Tensor, Tensor, Tensor],
    dependent: bool,
    rotation: tuple[object, ...] = _NO_ROTATION,
    slices: int = 0,
    new_heads: int = 0,
) -> None:
    """`grid` is (query blocks, splits). `layout` is the table, lengths, visible, offsets and rows."""
    (_, heads, dim), (page_size, kv_heads) = q.shape, cache.keys.shape[1:3]
    table, lengths, visible, offsets, rows = layout
    table = dense_rows(table)
    attend[grid[0] * kv_heads, 1, grid[1]](
        *rotation, q, cache.keys, cache.values, table, lengths.contiguous(), visible, offsets, *results,
        rows, table.stride(0),
        heads, kv_heads, dim, max(power_of_two(dim), 16), slices, page_size, cache.window,
        dim**-0.5 * math.log2(math.e), new_heads, plan.queries, plan.keys, plan.many_rows,
        plan.many_rows or plan.stages > 2, chip_of(q.device).converts_fp8,
        num_warps=plan.warps, num_stages=plan.stages, **launch_options(dependent),
    )  # fmt: skip


def _attend(q: Tensor, cache: KVCache, batch: PagedBatch, dependent: bool, *rotation: Any) -> Tensor:
    """With `_launch`'s arguments for a rotation, the kernel first fills `q` and the cache."""
    (tokens, heads, dim), (sequences, width) = q.shape, batch.table.shape
    page_size, kv_heads = cache.keys.shape[1:3]
    rows = tokens // sequences
    plan = _plan_for(q, cache, sequences, rows)
    query_blocks = sequences * blocks(rows * heads // kv_heads, plan.queries)
    reach = width * page_size if cache.window is None else min(width * page_size, cache.window + rows - 1)
    splits = 1
    if reach > plan.shortest_split and not (plan.many_rows and 2 * query_blocks * kv_heads > _WIDE_PROGRAMS):
        wanted = _PROGRAMS // (query_blocks * kv_heads)
        splits = clamp(wanted, 1, min(blocks(reach, plan.keys), MOST_SPLITS))
    out, partials = q.new_empty(tokens, heads * dim), empty_partials(q, splits)
    layout = (batch.table, batch.lengths, None if batch.visible is None else batch.visible.contiguous(), None)
    _launch(plan, (query_blocks, splits), q, cache, (*layout, rows), (out, *partials), dependent, *rotation)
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
    sequences = batch.table.shape[0]
    rows, group = bucket(q.shape[0] // sequences), q.shape[1] // cache.keys.shape[2]
    plan = _plan_for(q, cache, sequences, rows)
    new_heads = power_of_two(rows * (group + 2))
    if rows * group > plan.queries or new_heads > _MOST_NEW_HEADS:
        return _attend(
            rope_store(qkv, norms, rope, cache, batch, dependent=dependent), cache, batch, dependent
        )
    rotation = rotation_arguments(qkv, norms, rope, batch)
    return _attend(q, cache, batch, dependent, rotation, pack_slices(rope.slices), new_heads)


def packed_attention(
    qkv: Tensor, norms: HeadNorms | None, rope: Rope, cache: KVCache, packed: PackedBatch, *, dependent: bool
) -> Tensor:
    """Single tokens are bound by memory and prompts by arithmetic, so each kind has its own launch."""
    q = rope_store(qkv, norms, rope, cache, packed, dependent=dependent)
    (tokens, heads, dim), singles = q.shape, len(packed.table) - packed.prompts
    group, offsets = heads // cache.keys.shape[2], packed.offsets.contiguous()
    results = q.new_empty(tokens, heads * dim), *empty_partials(q, 1)
    plan = _plan_for(q, cache, 1, max(tokens, 32))._replace(many_rows=True)
    layout = (packed.table[singles:], packed.lengths[singles:], None, offsets[singles:], packed.prompts)
    _launch(plan, (tokens * group // plan.queries + packed.prompts, 1), q, cache, layout, results, dependent)
    if singles:
        plan = _plan_for(q, cache, _USUAL_SINGLES, 1)
        plan = plan._replace(queries=max(power_of_two(group), 16), many_rows=False)
        _launch(
            plan, (singles, 1), q, cache, (packed.table, packed.lengths, None, offsets, 0), results, dependent
        )
    return results[0]


paged_attention_declines = self_attention_declines = packed_attention_declines = rope_store_declines
