"""Gives a skeleton its weights, one tensor at a time, and our projections in place of its linear layers."""

import re
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from omnihal.models.via_transformers.experts import RoutedExperts, experts_of
from omnihal.models.via_transformers.skeleton import set_tensor
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.layers.linear import ColumnLinear
from omnihal.runtime.loading.weights import Weights

# Older checkpoints hold these masks and frequencies, which follow from the config.
_DERIVED = r"rotary_emb\.inv_freq$|\.(attn|attention)\.(masked_)?bias$|position_ids$"


class Projection(nn.Module):
    """Stands in for a linear layer, so that it runs on the platform's kernels and may be quantised."""

    def __init__(self, project: Callable[[Tensor], Tensor], weights: Weights) -> None:
        super().__init__()
        self._project = project
        # Some classes read this for its dtype. One that computes with it fails on its shape.
        self.weight = torch.zeros(1, dtype=weights.dtype, device=weights.device)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.weight.dtype).contiguous()
        return self._project(rows).view(*x.shape[:-1], -1)


def fill(model: Any, used: Collection[str], weights: Weights, ops: OpTable) -> None:
    tensors, head = model.state_dict(), model.get_output_embeddings()
    _leave_the_rest(model, tensors.keys() - used, weights)
    ties = model.all_tied_weights_keys.items()
    twins = {name: to for name, to in ties if name in used and weights.tie(name, to)}

    @cache
    def take(name: str) -> Tensor:
        if name in twins:
            return take(twins[name])
        exact = any(part in name for part in model._keep_in_fp32_modules_strict or ())
        return weights.take(name, *tensors[name].shape, dtype=torch.float32 if exact else None)

    experts = experts_of(model)
    for path, module in experts.items():
        model.set_submodule(path, RoutedExperts(module, weights / path, ops))
    counts = {len(module.down_proj) for module in experts.values()}
    for path, module in list(model.named_modules()):
        if type(module) not in (nn.Linear, Conv1D) or (name := f"{path}.weight") not in used:
            continue
        own = weights.for_head if module is head else weights
        if len(module.weight) in counts:  # A router keeps its precision.
            own = weights.unquantised
        if name in twins and not own.quantize:
            bias = None if module.bias is None else take(f"{path}.bias")
            project: Callable[[Tensor], Tensor] = partial(ops.project, weight=take(name), bias=bias)
        else:
            project = _linear(module, path, own, ops)
        model.set_submodule(path, Projection(project, weights))
    for name in model.state_dict():
        if name in used:
            set_tensor(model, name, take(name))
    take.cache_clear()  # It refers to itself, so it would hold the weights until a collection.


def _linear(module: Any, path: str, weights: Weights, ops: OpTable) -> ColumnLinear:
    outputs, inputs = module.weight.shape
    if isinstance(module, Conv1D):
        outputs, inputs = inputs, outputs
        if weights.adapter and weights.adapter.replaces(f"{path}.weight"):
            raise CheckpointError(f"the adapter replaces all of {path}; merge it with PEFT, and load that")
    return ColumnLinear(weights, ops, inputs, {path: outputs}, module.bias is not None)


def _leave_the_rest(model: Any, unused: Collection[str], weights: Weights) -> None:
    ignored = "|".join([_DERIVED, *(model._keys_to_ignore_on_load_unexpected or ())])
    for name in weights.source.shapes or ():
        if name in unused or re.search(ignored, name):
            weights.leave(name, "text does not pass through it")
