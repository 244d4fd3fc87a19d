"""The rotation and cache write, and attention over pages, through c/attention.c."""

import torch
from torch import Tensor

from omnihal.platforms.devices.cpu.launch import dense, launch
from omnihal.platforms.ops.attention import PagedSpec
from omnihal.platforms.ops.paged_batch import HeadNorms, KVCache, PagedBatch, Rope

WIDEST_HEAD, QUERIES, KEYS = 512, 4, 64  # As in c/attention.c.
DECODE_SPLITS = 8
"""One row has too few heads to keep the threads evenly busy, so its keys are shared out too."""
MOST_WHOLE_ROWS = 256


def head_declines(spec: PagedSpec) -> str | None:
    fits = spec.head_dim % 16 == 0 and spec.head_dim <= WIDEST_HEAD
    return None if fits else f"needs a head size that is a multiple of 16, up to {WIDEST_HEAD}"


def paged_declines(spec: PagedSpec) -> str | None:
    if spec.whole and spec.window is None and spec.rows > MOST_WHOLE_ROWS:
        return f"torch's attention is quicker past {MOST_WHOLE_ROWS} rows that need no mask"
    return head_declines(spec)


def rope_store(qkv: Tensor, norms: HeadNorms | None, rope: Rope, cache: KVCache, batch: PagedBatch) -> Tensor:
    pages, page_size, kv_heads, dim = cache.keys.shape
    tokens, heads = qkv.shape[0], qkv.shape[1] // dim - 2 * kv_heads
    q = qkv.new_empty(tokens, heads, dim)
    query, key, eps, parts = norms or (None, None, 0, 1)
    norm_dtype = qkv.dtype if query is None else query.dtype
    inputs = (
        qkv.contiguous(),
        *(dense(weight, norm_dtype) for weight in (query, key)),
        *(dense(table, torch.float32) for table in (rope.cos, rope.sin)),
        dense(batch.write_at, torch.int64),
    )
    sizes = (qkv.dtype, norm_dtype, heads, kv_heads, dim, pages * page_size, parts, float(eps))
    units = tokens * (heads + 2 * kv_heads)
    launch("rope_store", units, dim, *inputs, q, cache.keys, cache.values, *sizes, *rope.slices)
    return q


def paged_attention(q: Tensor, cache: KVCache, batch: PagedBatch) -> Tensor:
    (tokens, heads, dim), (sequences, width) = q.shape, batch.table.shape
    pages, page_size, kv_heads, _ = cache.keys.shape
    rows = tokens // sequences
    splits = DECODE_SPLITS if rows == 1 and width * page_size > KEYS else 1
    parts, out = (
        q.new_empty(tokens, heads, splits, dim + 2, dtype=torch.float32),
        q.new_empty(tokens, heads * dim),
    )
    layout = (dense(part, torch.int32) for part in (batch.table, batch.lengths, batch.visible))
    tensors = (q.contiguous(), cache.keys, cache.values, *layout, parts, out)
    sizes = (q.dtype, rows, heads, kv_heads, dim, pages, page_size, width, cache.window or 0, splits)
    tiles = sequences * kv_heads * -(-rows * heads // kv_heads // QUERIES)
    launch("attend", tiles * splits, QUERIES * KEYS * dim, *tensors, *sizes)
    launch("merge", tokens * heads, splits * dim, *tensors, *sizes)
    return out
