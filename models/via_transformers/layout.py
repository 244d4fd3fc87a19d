"""Shows a checkpoint's tensors under the names that a transformers class, and so its adapters, use."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.loading.shard import Shard
from omnihal.runtime.loading.weights import TensorSource, Weights

_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
"""Mixtral's names for an expert's matrices, which other families took over."""


class _Renamed:
    def __init__(self, source: TensorSource, rename: Callable[[str], str], turned: Collection[str]) -> None:
        """The matrices in `turned` are stored as [inputs, outputs], and are shown the usual way."""
        self._source, self._turned = source, turned
        stored = source.shapes or {}
        self._names = {rename(name): name for name in stored}
        if len(self._names) < len(stored):
            twice = min(stored.keys() - self._names.values())
            raise CheckpointError(f"the checkpoint has both {twice} and {self._names[rename(twice)]}")
        self.shapes: Mapping[str, tuple[int, ...]] | None = source.shapes and {
            name: stored[old][:: -1 if name in turned else 1] for name, old in self._names.items()
        }

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, shard: Shard | None
    ) -> Tensor:
        stored = self._names.get(name, name)
        if name not in self._turned:
            return self._source.read(stored, shape, dtype, device, shard)
        shard = shard and Shard(1 - shard.axis, shard.start, shard.stop)
        return self._source.read(stored, shape[::-1], dtype, device, shard).T.contiguous()

    def equal(self, first: str, second: str) -> bool:
        return self._source.equal(self._names[first], self._names[second])


def in_class_layout(model: Any, weights: Weights) -> Weights:
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    modules, base = dict(model.named_modules()), f"{model.base_model_prefix}."

    def rename(stored: str) -> str:
        """A checkpoint of the trunk alone, such as GPT-2's, lacks the trunk's prefix."""
        name: str = rename_source_key(stored, renamings, [])[0]
        name = re.sub(r"(?<=\.experts\.)(\d+)\.(w[123])\.", lambda m: f"{m[1]}.{_PARTS[m[2]]}.", name)
        owner = name.rpartition(".")[0]
        return base + name if owner not in modules and base + owner in modules else name

    packed = {rename(name): matrix for name, matrix in weights.packed.items()}
    unused = {rename(name): reason for name, reason in weights.unused.items()}
    turned = {f"{path}.weight" for path, module in modules.items() if isinstance(module, Conv1D)}
    source = _Renamed(weights.source, rename, turned - packed.keys())
    return replace(weights, source=source, packed=packed, unused=unused)
