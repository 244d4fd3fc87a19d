"""The norm and rotation of queries and keys, which the attention ops and their samples share."""

import torch
from torch import Tensor

from omnihal.platforms.ops.paged_batch import HeadNorms, Rope
from omnihal.platforms.ops.projection import rms_norm


def _norm_heads(x: Tensor, weight: Tensor, norms: HeadNorms) -> Tensor:
    pieces = x.view(*x.shape[:2], norms.parts, -1)
    return rms_norm(pieces, weight.view(norms.parts, -1), norms.eps).flatten(-2)


def rotate(qk: Tensor, kv_heads: int, norms: HeadNorms | None, rope: Rope) -> Tensor:
    """`qk` is [tokens, heads + kv_heads, dim], with the keys last. The result is float32."""
    qk = qk.float()
    if norms is not None:
        q, k = qk[:, :-kv_heads], qk[:, -kv_heads:]
        qk = torch.cat([_norm_heads(q, norms.query, norms), _norm_heads(k, norms.key, norms)], 1)
    pieces, start = [], 0
    for width in rope.slices:
        middle, pairs = start + width // 2, slice(start // 2, (start + width) // 2)
        first, second = qk[..., start:middle], qk[..., middle : start + width]
        cos, sin = rope.cos[:, None, pairs], rope.sin[:, None, pairs]
        pieces += [first * cos - second * sin, second * cos + first * sin]
        start += width
    return torch.cat(pieces, -1)
