"""The arguments that the attention ops share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Rope(NamedTuple):
    """Rotation tables for one forward pass: float32 [tokens, head_dim / 2]."""

    cos: Tensor
    sin: Tensor
    slices: tuple[int, ...]
    """Widths that add up to the head size. In a slice of width d, element i pairs with i + d / 2."""


class HeadNorms(NamedTuple):
    """RMSNorm weights, [head_dim], for every query and key head."""

    query: Tensor
    key: Tensor
    eps: float
    parts: int = 1
    """A head is normalised in this many equal pieces. No slice of the rotation lies in two."""


class KVCache(NamedTuple):
    """One layer's pages: contiguous [pages, page_size, kv_heads, head_dim].

    Unwritten parts may be NaN, apart from the values that `Kernel.whole_pages_from` asks for. Pages have
    the activations' dtype, or are uint8 and hold 8-bit floats with no scale, as `float8.py` defines them.
    """

    keys: Tensor
    values: Tensor
    window: int | None = None
    """A row sees only its last `window` visible tokens."""

    @property
    def is_fp8(self) -> bool:
        return self.keys.dtype == torch.uint8


class PagedBatch(NamedTuple):
    """Sequences that each bring the same number of new rows: tokens = sequences x rows.

    A sequence's new rows are its last ones. One that has fewer is padded at the front; padding rows
    write to a spare page, and their results mean nothing.
    """

    table: Tensor
    """int32 [sequences, width]: each sequence's pages. Entries past its length are valid page numbers."""
    lengths: Tensor
    """int32 [sequences]: tokens in the cache, the new rows included. At least 1."""
    write_at: Tensor
    """int64 [tokens]: page x page_size + offset, where each new row's key and value go."""
    host_lengths: Sequence[int]
    """`lengths` on the host, updated in place before each replay. A kernel must not bake them in."""
    visible: Tensor | None = None
    """int32 [tokens]: how many tokens each row sees. None is causal: the last row sees them all."""
    whole: bool = False
    """A promise that `visible` is each sequence's length, so no mask is needed. Never captured in a graph."""


class PackedBatch(NamedTuple):
    """Sequences that each bring their own number of new tokens, one after another. Attention is causal.

    The fields that `PagedBatch` also has mean the same. A sequence may bring no tokens at all.
    """

    table: Tensor
    lengths: Tensor
    write_at: Tensor
    host_lengths: Sequence[int]
    offsets: Tensor
    """int32 [sequences + 1]: where each sequence's tokens start, and at the end the number of tokens."""
    host_offsets: Sequence[int]
    """`offsets` on the host, updated in place before each replay."""
    prompts: int
    """Only the last this many sequences may bring more than one token."""
