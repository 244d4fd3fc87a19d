"""Random KV caches and rotations, for the samples of the attention ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from omnihal.platforms.ops.float8 import to_fp8
from omnihal.platforms.ops.outliers import add_common_key, add_sinks
from omnihal.platforms.ops.paged_batch import HeadNorms, KVCache, Rope
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.rotation import rotate

_ROTATION_ERROR = 2e-6
"""Of a head's largest value: more than two orders of float32 arithmetic differ by."""


def sample_cache(
    spec: Any,
    make: RandomTensors,
    lengths: Sequence[int],
    counts: Sequence[int],
    room: Sequence[int],
    written: bool,
) -> tuple[KVCache, Tensor, Tensor]:
    """A cache in shuffled pages, with NaN wherever nothing has been written. Then its table and `write_at`.

    Each sequence has pages for `room` tokens. The last `counts` of its `lengths` are new, and are in the
    cache only if `written`.
    """
    size = spec.page_size
    owned = [-(-tokens // size) for tokens in room]
    order = iter(make.choices.sample(range(sum(owned) + 1), sum(owned) + 1))
    nobodys = next(order)
    table = torch.tensor([[next(order) for _ in range(n)] + [nobodys] * (max(owned) + 1 - n) for n in owned])
    places = (table[..., None] * size + torch.arange(size)).view(len(table), -1)
    at, ends = torch.arange(places.shape[1]), torch.tensor(lengths)[:, None]
    starts = ends - torch.tensor(counts)[:, None]
    unwritten = torch.ones((sum(owned) + 1) * size, dtype=torch.bool)
    unwritten[places[at < (ends if written else starts)]] = False
    unread = unwritten.view(-1, size).clone()
    if make.whole_pages:
        unread[table.gather(1, (ends - 1) // size)] = False
    shape = (sum(owned) + 1, size, spec.kv_heads, spec.head_dim)
    keys, values = (make.normal(shape, spec.dtype) for _ in range(2))
    if make.outliers:
        cached = ends if written else starts
        sinks = places.gather(1, cached // 2)[cached > 0]
        add_sinks(keys.view(-1, *shape[2:]), values.view(-1, *shape[2:]), sinks, make)
        if written:
            add_common_key(keys)
    keys, values = (
        part.masked_fill(holes.view(-1, size, 1, 1).to(make.device), torch.nan)
        for part, holes in ((keys, unwritten), (values, unread))
    )
    if spec.fp8_cache:
        keys, values = to_fp8(keys), to_fp8(values)
    write_at = places[(at >= starts) & (at < ends)]
    return KVCache(keys, values, spec.window), table.int().to(make.device), write_at.to(make.device)


def rotation_sample(spec: Any, make: RandomTensors, tokens: int) -> tuple[Tensor, HeadNorms | None, Rope]:
    """The arguments that come before the cache, for the ops that rotate."""
    dim = spec.head_dim
    qkv = make.normal((tokens, (spec.heads + 2 * spec.kv_heads) * dim), spec.dtype, std=1.5)
    if make.outliers and spec.norms:  # Every other token's squares pass float16's range.
        loud = qkv[::2, : (spec.heads + spec.kv_heads) * dim]
        loud.copy_(loud.float() * 200)
    query, key = (make.normal((dim,), spec.dtype, std=0.3, mean=1) for _ in range(2))
    angles = make.normal((tokens, dim // 2), torch.float32, std=3)
    rope = Rope(angles.cos(), angles.sin(), spec.slices or (dim,))
    norms = HeadNorms(query, key, 0.1, spec.norms) if spec.norms else None
    if spec.fp8_cache:
        _avoid_ties(qkv.view(tokens, -1, dim)[:, spec.heads - 1 : -spec.kv_heads], norms, rope, make)
    return qkv, norms, rope


def _avoid_ties(qk: Tensor, norms: HeadNorms | None, rope: Rope, make: RandomTensors) -> None:
    """Draws again each key that a correct kernel could round to either of two 8-bit floats.

    The bytes written must then be exactly the reference's, and the result needs no wider tolerance.
    `qk` is [tokens, 1 + kv_heads, dim]: one query, and the keys.
    """
    keys = qk[:, 1:]
    while True:
        turned = rotate(qk, keys.shape[1], norms, rope)[:, 1:]
        error = _ROTATION_ERROR * turned.abs().amax(-1, keepdim=True)
        tied = (to_fp8(turned - error) != to_fp8(turned + error)).any(-1, keepdim=True)
        if not tied.any():
            return
        keys.copy_(torch.where(tied, make.normal(tuple(keys.shape), keys.dtype, std=1.5), keys))
