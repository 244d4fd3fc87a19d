"""Takes over a model's attention, through transformers' attention interface."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from omnihal.models.rotary import no_rotation
from omnihal.platforms.ops.paged_batch import KVCache, PackedBatch, PagedBatch
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.layers.pipeline import AttentionShape

UNMASKED, SURVEYED, PROBED = "omnihal", "omnihal_survey", "omnihal_probe"
"""Names of attention implementations. The first has no mask function, so transformers builds no mask."""

# Not every class passes its caller's arguments on to attention.
_current: ContextVar[Callable[..., Tensor]] = ContextVar("attention")


def _attend(*arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return _current.get()(*arguments, **options), None


for _name in (UNMASKED, SURVEYED, PROBED):
    AttentionInterface.register(_name, _attend)


@contextmanager
def attending_with(attention: Callable[..., Tensor]) -> Iterator[None]:
    token = _current.set(attention)
    try:
        yield
    finally:
        _current.reset(token)


def token_rows(ids: Tensor, positions: Tensor) -> dict[str, object]:
    """A class's arguments, from two of [tokens, 1].

    Each token is a row of the batch. So only attention can carry anything from one token to another, and no
    sequence can reach its neighbour. Without a mask, some classes look for padding on the host.
    """
    mask = torch.ones_like(ids)
    return {"input_ids": ids, "position_ids": positions, "attention_mask": mask, "use_cache": False}


class OutOfCaches(Exception):
    """Ends a warm-up's pass, which brings only the first layers' caches."""


class PagedAttention:
    """The attention of one forward pass. The class has rotated its heads already."""

    def __init__(
        self, ops: OpTable, shape: AttentionShape, caches: Sequence[KVCache], batch: PagedBatch | PackedBatch
    ) -> None:
        self._ops, self._caches, self._batch, self._dtype = ops, iter(caches), batch, shape.dtype
        self._no_rotation = no_rotation(len(batch.write_at), shape.head_dim, shape.device)

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None,
        scaling: float | None = None,
        **surveyed: object,
    ) -> Tensor:
        """[tokens, 1, heads, dim], from three of [tokens, heads, 1, dim]."""
        if (cache := next(self._caches, None)) is None:
            raise OutOfCaches
        tokens, heads, _, dim = query.shape
        if scaling is not None and abs(scaling * dim**0.5 - 1) > 1e-7:  # The op scales by dim ** -0.5.
            query = query * (scaling * dim**0.5)
        qkv = torch.cat([query, key, value], 1).reshape(tokens, -1).to(self._dtype).contiguous()
        attended = self._ops.self_attention(qkv, None, self._no_rotation, cache, self._batch)
        return attended.view(tokens, 1, heads, dim)
