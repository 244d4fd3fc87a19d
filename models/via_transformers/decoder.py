"""Runs a transformers model as a stage's arithmetic."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from omnihal.models.via_transformers.attention import (
    UNMASKED,
    OutOfCaches,
    PagedAttention,
    attending_with,
    token_rows,
)
from omnihal.models.via_transformers.experts import RoutedExperts
from omnihal.models.via_transformers.skeleton import fix_rotary_frequencies
from omnihal.models.via_transformers.survey import Survey
from omnihal.platforms.ops.paged_batch import KVCache, PackedBatch, PagedBatch
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.layers.pipeline import AttentionShape, StepShape
from omnihal.runtime.layers.sampler import Sampler


class _TrunkOutput(tuple[Tensor]):
    """Has the hidden states where transformers' outputs do, and None for all else."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class _FinishedTrunk(nn.Module):
    def forward(self, *_: object, finished: Tensor, **__: object) -> _TrunkOutput:
        return _TrunkOutput([finished])


def _with_module(model: Any, path: str, module: nn.Module) -> Any:
    """A model that shares all but one module with `model`."""
    name, _, rest = path.partition(".")
    twin = copy.copy(model)
    twin._modules = model._modules | {
        name: _with_module(model._modules[name], rest, module) if rest else module
    }
    return twin


class ClassDecoder:
    def __init__(
        self, model: Any, found: Survey, context: int, ops: OpTable, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._ops, self._context = ops, context
        model.config._attn_implementation = UNMASKED
        fix_rotary_frequencies(model)
        self._trunk = model.get_submodule(found.trunk)
        # What follows the trunk, such as a scale or a cap on the logits, is in the class's own forward.
        self._head = _with_module(model, found.trunk, _FinishedTrunk())
        windows = found.windows
        full = frozenset(layer for layer, window in enumerate(windows) if window is None)
        window = max(filter(None, windows), default=None)
        self.attention = AttentionShape(
            len(windows), *found.heads, dtype, device, window=window, full_layers=full
        )
        warm_up_layers = max(map(windows.index, windows)) + 1
        routed = any(isinstance(module, RoutedExperts) for module in model.modules())
        self.shape = StepShape(found.width, found.vocabulary, warm_up_layers=warm_up_layers, routed=routed)

    def embed(self, inputs: Tensor) -> Tensor:
        """Keeps the ids, because a class may scale their embeddings or look them up in every layer."""
        return inputs.clamp(min=0)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        caches: Sequence[KVCache],
        batch: PagedBatch | PackedBatch,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Includes the final norm."""
        with suppress(OutOfCaches):
            hidden = self.run_trunk(x, positions, PagedAttention(self._ops, self.attention, caches, batch))
            return hidden if rows is None else hidden.index_select(0, rows)
        size = (len(x if rows is None else rows), self.shape.hidden)
        return torch.zeros(size, dtype=self.attention.dtype, device=x.device)

    def run_trunk(self, ids: Tensor, positions: Tensor, attention: Callable[..., Tensor]) -> Tensor:
        # A step may run past the context's end, and so past a table of learnt positions.
        arguments = token_rows(ids, positions.clamp(max=self._context - 1))
        with attending_with(attention):
            hidden: Tensor = self._trunk(**arguments)[0]
        return hidden[:, 0].to(self.attention.dtype)

    def choose(self, hidden: Tensor, sampler: Sampler) -> Tensor:
        return sampler.sample(self.logits(hidden))[:, None]

    def normalise(self, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        states = hidden[:, None]
        logits: Tensor = self._head(inputs_embeds=states, use_cache=False, finished=states).logits
        return logits[:, 0].to(hidden.dtype).contiguous()
