"""Grouped-query attention, with the scale head_dim ** -0.5, and the rotation and cache write before it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omnihal.platforms.ops.cache_samples import rotation_sample, sample_cache
from omnihal.platforms.ops.float8 import from_fp8, to_fp8
from omnihal.platforms.ops.op import Op, Runner, awkward, bucket
from omnihal.platforms.ops.outliers import add_common_key, add_sinks, sample_queries
from omnihal.platforms.ops.paged_batch import HeadNorms, KVCache, PagedBatch, Rope
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.rotation import rotate

F32 = torch.float32
_MOST_SCORES = 1 << 25
_CONTEXT = 300


class AttentionSpec(NamedTuple):
    dtype: torch.dtype
    rows: int
    heads: int
    kv_heads: int
    head_dim: int
    masked: bool = True


class PagedSpec(NamedTuple):
    dtype: torch.dtype
    sequences: int
    rows: int
    """The bucket of new rows in each sequence: 1 in decode."""
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int = 16
    window: int | None = None
    causal: bool = True
    norms: int = 0
    """The pieces in which a head is normalised, if it is."""
    slices: tuple[int, ...] = ()
    """Empty where the head rotates as one slice. This and `norms` do not apply to `paged_attention`."""
    whole: bool = False
    fp8_cache: bool = False


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """q is [batch, rows, heads, dim], as is the result; k and v are [batch, keys, kv_heads, dim].

    The mask, [batch, rows, keys], is true where a row sees a key. Every row sees at least one, and
    without a mask all of them.
    """
    return in_row_blocks(_weigh_values, q, k.float(), v.float(), mask)


def in_row_blocks(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    """Bounds the memory of an attention that holds a score for each query and key."""
    batch, rows, heads, _ = q.shape
    if rows == 1 or batch * rows * heads * k.shape[1] <= _MOST_SCORES:
        return attend(q, k, v, mask)
    step = max(_MOST_SCORES // (batch * heads * k.shape[1]), 1)
    spans = [slice(start, start + step) for start in range(0, rows, step)]
    return torch.cat([attend(q[:, span], k, v, None if mask is None else mask[:, span]) for span in spans], 1)


def _weigh_values(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    batch, rows, heads, dim = q.shape
    keys, kv_heads = k.shape[1:3]
    grouped = q.float().transpose(1, 2).reshape(batch, kv_heads, -1, dim)
    scores = (grouped @ k.permute(0, 2, 3, 1) * dim**-0.5).view(batch, heads, rows, keys)
    if mask is not None:
        scores = scores.masked_fill(~mask[:, None], -torch.inf)
    weights = scores.softmax(-1).view(batch, kv_heads, -1, keys)
    return (weights @ v.transpose(1, 2)).view(batch, heads, rows, dim).transpose(1, 2).to(q.dtype)


def _gather(cache: KVCache, pages: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Copies of these pages' keys and values, in the activations' dtype."""
    copies = [part.index_select(0, pages) for part in (cache.keys, cache.values)]
    return [from_fp8(part, dtype) for part in copies] if cache.is_fp8 else copies


def _attend_whole(run: Runner, q: Tensor, cache: KVCache, batch: PagedBatch) -> Tensor:
    """One sequence at a time, so that unequal lengths need no mask."""
    rows, page_size, results = q.shape[0] // batch.table.shape[0], cache.keys.shape[1], []
    for sequence, length in enumerate(batch.host_lengths):
        pages = batch.table[sequence, : -(-length // page_size)]
        k, v = (part.flatten(0, 1)[None, :length] for part in _gather(cache, pages, q.dtype))
        own = q[None, sequence * rows : (sequence + 1) * rows]
        results.append(run(ATTENTION, own, k, v, None).reshape(rows, -1))
    return results[0] if len(results) == 1 else torch.cat(results)


def paged_attention(run: Runner, q: Tensor, cache: KVCache, batch: PagedBatch) -> Tensor:
    """Attends from q [tokens, heads, dim] to the cache, and returns [tokens, heads x dim]."""
    if batch.whole and cache.window is None:
        return _attend_whole(run, q, cache, batch)
    sequences, rows = batch.table.shape[0], q.shape[0] // batch.table.shape[0]
    pages, lengths = batch.table.reshape(-1), batch.lengths[:, None]
    shape = (sequences, -1, *cache.keys.shape[2:])
    k, v = (part.view(shape) for part in _gather(cache, pages, q.dtype))
    at = torch.arange(k.shape[1], dtype=torch.int32, device=q.device)
    unwritten = (at >= lengths)[:, :, None, None]
    if batch.visible is not None:
        visible = batch.visible.view(sequences, rows)
    elif rows > 1:
        visible = (lengths + torch.arange(1 - rows, 1, dtype=torch.int32, device=q.device)).clamp(min=1)
    else:
        visible = lengths
    mask = at < visible[..., None]
    if cache.window is not None:
        mask = mask & (at >= visible[..., None] - cache.window)
    k, v = k.masked_fill_(unwritten, 0), v.masked_fill_(unwritten, 0)
    return run(ATTENTION, q.view(sequences, rows, *q.shape[1:]), k, v, mask).reshape(q.shape[0], -1)


def rope_store(qkv: Tensor, norms: HeadNorms | None, rope: Rope, cache: KVCache, batch: PagedBatch) -> Tensor:
    """Normalises and rotates q and k in float32, writes k and v, and returns q [tokens, heads, dim].

    `qkv` is [tokens, (heads + 2 kv_heads) x dim].
    """
    kv_heads, dim = cache.keys.shape[2:]
    heads = qkv.view(qkv.shape[0], -1, dim)
    qk, v = rotate(heads[:, :-kv_heads], kv_heads, norms, rope), heads[:, -kv_heads:]
    if cache.is_fp8:  # A key is rounded once, from float32.
        k, v, qk = to_fp8(qk[:, -kv_heads:]), to_fp8(v), qk.to(qkv.dtype)
    else:
        qk = qk.to(qkv.dtype)
        k = qk[:, -kv_heads:]
    cache.keys.view(-1, kv_heads, dim).index_copy_(0, batch.write_at, k)
    cache.values.view(-1, kv_heads, dim).index_copy_(0, batch.write_at, v)
    return qk[:, :-kv_heads].contiguous()


def self_attention(
    run: Runner, qkv: Tensor, norms: HeadNorms | None, rope: Rope, cache: KVCache, batch: PagedBatch
) -> Tensor:
    """`rope_store`, then `paged_attention`."""
    return run(PAGED_ATTENTION, run(ROPE_STORE, qkv, norms, rope, cache, batch), cache, batch)


def _paged_spec(x: Tensor, heads: int, cache: KVCache, batch: PagedBatch) -> PagedSpec:
    _, page_size, kv_heads, dim = cache.keys.shape
    sequences = batch.table.shape[0]
    buckets = bucket(sequences), bucket(x.shape[0] // sequences)
    sizes = (*buckets, heads, kv_heads, dim, page_size)
    causal = batch.visible is None
    return PagedSpec(x.dtype, *sizes, cache.window, causal, whole=batch.whole, fp8_cache=cache.is_fp8)


def _fused_spec(
    qkv: Tensor, norms: HeadNorms | None, rope: Rope, cache: KVCache, batch: PagedBatch
) -> PagedSpec:
    kv_heads, dim = cache.keys.shape[2:]
    spec = _paged_spec(qkv, qkv.shape[1] // dim - 2 * kv_heads, cache, batch)
    return spec._replace(
        norms=norms.parts if norms else 0, slices=rope.slices if len(rope.slices) > 1 else ()
    )


def _attention_spec(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> AttentionSpec:
    return AttentionSpec(q.dtype, bucket(q.shape[1]), q.shape[2], k.shape[2], q.shape[3], mask is not None)


def _attention_sample(spec: AttentionSpec, make: RandomTensors) -> tuple[Any, ...]:
    rows = awkward(spec.rows)
    keys = rows + 37
    q = sample_queries((2, rows, spec.heads, spec.head_dim), spec.dtype, make)
    k, v = (make.normal((2, keys, spec.kv_heads, spec.head_dim), spec.dtype) for _ in range(2))
    if make.outliers:
        add_sinks(k.flatten(0, 1), v.flatten(0, 1), torch.tensor([0, keys + keys // 2]), make)
        add_common_key(k)
    mask = (
        torch.arange(keys, device=make.device) <= make.integers((2, rows, 1), keys) if spec.masked else None
    )
    return q, k, v, mask


def _cache_sample(
    spec: PagedSpec, make: RandomTensors, written: bool, context: int
) -> tuple[KVCache, PagedBatch]:
    """Unequal lengths. Past the first few they are short, so that a large batch is quick to compare."""
    sequences, rows = awkward(spec.sequences), awkward(spec.rows)
    room = [rows + (8 if i >= 16 else 40 if i % 2 else context) for i in range(sequences)]
    lengths = [make.choices.randint(rows, most) for most in room]
    lengths[0] = make.choices.randint(room[0] - 40, room[0])
    cache, table, write_at = sample_cache(spec, make, lengths, [rows] * sequences, room, written)
    blocks = [
        n if spec.whole else min(n, (n - rows + row) // 5 * 5 + 5) for n in lengths for row in range(rows)
    ]
    visible = None if spec.causal else make.tensor(blocks, torch.int32)
    return cache, PagedBatch(table, make.tensor(lengths, torch.int32), write_at, lengths, visible, spec.whole)


def paged_sample(spec: PagedSpec, make: RandomTensors, context: int = _CONTEXT) -> tuple[Any, ...]:
    cache, batch = _cache_sample(spec, make, written=True, context=context)
    return sample_queries((len(batch.write_at), spec.heads, spec.head_dim), spec.dtype, make), cache, batch


def fused_sample(spec: PagedSpec, make: RandomTensors, context: int = _CONTEXT) -> tuple[Any, ...]:
    cache, batch = _cache_sample(spec, make, written=False, context=context)
    return *rotation_sample(spec, make, len(batch.write_at)), cache, batch


def written_pages(qkv: Tensor, norms: object, rope: Rope, cache: KVCache, batch: object) -> list[Tensor]:
    return [cache.keys, cache.values]


_PAGED = (
    PagedSpec(F32, 1, 1, 16, 8, 128),
    PagedSpec(F32, 4, 1, 9, 3, 64),
    PagedSpec(F32, 1, 64, 16, 8, 128),
    PagedSpec(F32, 2, 2, 4, 2, 16, page_size=256),
    PagedSpec(F32, 2, 8, 2, 2, 64, window=72),
    PagedSpec(F32, 1, 32, 6, 2, 48, causal=False),
    PagedSpec(F32, 1, 4, 6, 2, 24),
    PagedSpec(F32, 2, 1, 4, 2, 24, fp8_cache=True),
    PagedSpec(F32, 2, 32, 4, 1, 128, causal=False, whole=True),
)
_FUSED = (
    *(spec._replace(norms=int(spec.heads == 2 * spec.kv_heads)) for spec in _PAGED),
    PagedSpec(F32, 1, 1, 32, 8, 128, norms=2, slices=(64, 32, 32)),
    PagedSpec(F32, 2, 16, 4, 2, 24, causal=False, norms=2, slices=(12, 6, 6), whole=True),
)

ATTENTION = Op(
    "attention",
    attention,
    _attention_spec,
    _attention_sample,
    (
        AttentionSpec(F32, 1, 16, 8, 128),
        AttentionSpec(F32, 64, 9, 3, 64),
        AttentionSpec(F32, 4, 2, 2, 24),
        AttentionSpec(F32, 32, 8, 2, 128, masked=False),
    ),
    roundings=2,
    hides_errors=False,
)
PAGED_ATTENTION = Op(
    "paged_attention",
    paged_attention,
    lambda q, cache, batch: _paged_spec(q, q.shape[1], cache, batch),
    paged_sample,
    _PAGED,
    roundings=2,
    fuses=True,
    hides_errors=False,
)
ROPE_STORE = Op(
    "rope_store", rope_store, _fused_spec, fused_sample, _FUSED, 1, written_pages, hides_errors=False
)
SELF_ATTENTION = Op(
    "self_attention",
    self_attention,
    _fused_spec,
    fused_sample,
    _FUSED,
    2.5,
    written_pages,
    fuses=True,
    hides_errors=False,
)
