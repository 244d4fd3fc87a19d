"""QK-norm, rotation and the cache write, as a kernel and as the first half of the fused attention kernel.

The device functions work on a tile whose rows are any (token, head) pairs of `qkv`. With `SELECTS` each
row chooses its tensor's address, so that one load or store serves the tile. Without it each tensor has its
own, under a mask.
"""

import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.attention import PagedSpec
from omnihal.platforms.ops.op import bucket
from omnihal.platforms.ops.paged_batch import HeadNorms, KVCache, PackedBatch, PagedBatch, Rope
from omnihal.platforms.triton.chip import chip_of
from omnihal.platforms.triton.float8 import to_fp8
from omnihal.platforms.triton.launch import (
    await_previous,
    blocks,
    launch_options,
    power_of_two,
    release_next,
)

LARGEST_HEAD = 256
_MOST_SLICES = 6


def pack_slices(slices: tuple[int, ...]) -> int:
    """Ten bits a width, because Triton 3.2 cannot index a tuple. 0 stands for a single slice."""
    return 0 if len(slices) == 1 else sum(width << 10 * i for i, width in enumerate(slices))


@triton.jit
def _pairing(DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    """For each element of a head: its partner, and its column of the rotation tables."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    partner, angle = (dims + DIM // 2) % DIM, dims % (DIM // 2)
    start = 0
    for i in tl.static_range(6):
        if (SLICES >> 10 * i) > 0:
            half = ((SLICES >> 10 * i) & 1023) // 2
            here = (dims >= start) & (dims < start + 2 * half)
            partner = tl.where(here, start + (dims - start + half) % (2 * half), partner)
            angle = tl.where(here, start // 2 + (dims - start) % half, angle)
            start += 2 * half
    return partner, angle


@triton.jit
def load_gains(
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SLICES: tl.constexpr,
    SELECTS: tl.constexpr,
) -> tl.tensor:
    """The norm weights of each element and of its partner. It reads only weights."""
    own, other = 1.0, 1.0
    if query_norm is not None:
        dims = tl.arange(0, BLOCK_DIM)[None, :]
        partner, _ = _pairing(DIM, BLOCK_DIM, SLICES)
        if SELECTS:
            weights = tl.where(head < HEADS, query_norm, key_norm)
            own, other = tl.load(weights + dims, dims < DIM, 0.0), tl.load(weights + partner)
        else:
            is_query, inside = head < HEADS, dims < DIM
            own = tl.where(
                is_query, tl.load(query_norm + dims, inside, 0.0), tl.load(key_norm + dims, inside, 0.0)
            )
            other = tl.where(is_query, tl.load(query_norm + partner), tl.load(key_norm + partner))
    return own, other


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    write_at: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    own_gain: tl.tensor,
    other_gain: tl.tensor,
    eps: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SLICES: tl.constexpr,
    NORMS: tl.constexpr,
    SELECTS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> None:
    """`token` (int64), `head` and `live` are columns. A query goes to `q`, a key or value to the cache."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    partner, angle = _pairing(DIM, BLOCK_DIM, SLICES)
    inside = live & (dims < DIM)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    plain, mate = tl.load(source + dims, inside, 0.0), tl.load(source + partner, inside, 0.0)
    cosine = tl.load(cos + token * (DIM // 2) + angle, inside, 0.0)
    sine = tl.load(sin + token * (DIM // 2) + angle, inside, 0.0)
    place = tl.load(write_at + token, live, 0)
    own, other = plain.to(tl.float32), mate.to(tl.float32)
    turned = own * own_gain * cosine + other * other_gain * tl.where(partner > dims, -sine, sine)
    for part in tl.static_range(NORMS):  # An element and its partner lie in one part.
        here = True if NORMS == 1 else dims // (DIM // NORMS) == part
        squares = tl.sum(tl.where(here, own * own, 0.0), 1)[:, None]
        turned *= tl.where(here, tl.rsqrt(squares / (DIM // NORMS) + eps), 1.0)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    row = tl.where(
        is_query, token * HEADS + head, place * KV_HEADS + (head + 2 * KV_HEADS * HEADS - HEADS) % KV_HEADS
    )
    if SELECTS and keys.dtype == q.dtype:
        target = tl.where(is_query, q, tl.where(is_value, values, keys))
        tl.store(target + row * DIM + dims, tl.where(is_value, plain, turned.to(plain.dtype)), inside)
    else:
        at, key, value = row * DIM + dims, turned, plain
        if keys.dtype != q.dtype:
            key = to_fp8(tl.where(is_value, own, turned), NATIVE_FP8)
            value = key
        tl.store(q + at, turned, inside & is_query)
        tl.store(keys + at, key, inside & (head >= HEADS) & (head < HEADS + KV_HEADS))
        tl.store(values + at, value, inside & is_value)


@triton.jit(do_not_specialize=["write_at", "tokens"])
def _rope_store(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    NORMS: tl.constexpr,
    cos: tl.tensor,
    sin: tl.tensor,
    write_at: tl.tensor,
    SELECTS: tl.constexpr,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    release_next(DEPENDENT)
    pair = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    token, head = (pair // (HEADS + 2 * KV_HEADS)).to(tl.int64), pair % (HEADS + 2 * KV_HEADS)
    own, other = load_gains(query_norm, key_norm, head, HEADS, DIM, BLOCK_DIM, SLICES, SELECTS)
    await_previous(DEPENDENT)
    rotate_and_store(
        qkv, cos, sin, write_at, q, keys, values, own, other, eps, token, head, token < tokens,
        HEADS, KV_HEADS, DIM, BLOCK_DIM, SLICES, NORMS, SELECTS, NATIVE_FP8,
    )  # fmt: skip


def rotation_arguments(
    qkv: Tensor, norms: HeadNorms | None, rope: Rope, batch: PagedBatch | PackedBatch
) -> tuple[object, ...]:
    """The first nine arguments of each kernel that rotates."""
    gains = (None, None, 0.0, 0) if norms is None else (norms.query, norms.key, float(norms.eps), norms.parts)
    tables = rope.cos.contiguous(), rope.sin.contiguous()
    return (
        qkv.contiguous(),
        *gains,
        *tables,
        batch.write_at.contiguous(),
        chip_of(qkv.device).selects_pointers,
    )


def empty_queries(qkv: Tensor, cache: KVCache) -> Tensor:
    kv_heads, dim = cache.keys.shape[2:]
    return qkv.new_empty(qkv.shape[0], qkv.shape[1] // dim - 2 * kv_heads, dim)


def rope_store(
    qkv: Tensor,
    norms: HeadNorms | None,
    rope: Rope,
    cache: KVCache,
    batch: PagedBatch | PackedBatch,
    *,
    dependent: bool,
) -> Tensor:
    q = empty_queries(qkv, cache)
    (tokens, heads, dim), kv_heads = q.shape, cache.keys.shape[2]
    # Few tokens wait on latency. With many, a thread that has several heads shares its set-up among them.
    elements, warps = (2048, 2) if bucket(tokens) >= 512 else (1024, 4)
    block = elements // power_of_two(dim)
    _rope_store[(blocks(tokens * (heads + 2 * kv_heads), block),)](
        *rotation_arguments(qkv, norms, rope, batch), q, cache.keys, cache.values, tokens,
        heads, kv_heads, dim, power_of_two(dim), pack_slices(rope.slices), block,
        chip_of(q.device).converts_fp8, num_warps=warps, **launch_options(dependent),
    )  # fmt: skip
    return q


def rope_store_declines(spec: PagedSpec) -> str | None:
    if spec.head_dim > LARGEST_HEAD:
        return f"takes heads of at most {LARGEST_HEAD}"
    return f"rotates at most {_MOST_SLICES} slices" if len(spec.slices) > _MOST_SLICES else None
