"""Runs a class's mixture of experts on the experts op, which can be captured. The class still routes."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate

from omnihal.models.via_transformers.skeleton import Unsupported
from omnihal.platforms.ops.experts import Routing
from omnihal.platforms.ops.projection import Norm
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.layers.experts import read_experts
from omnihal.runtime.loading.weights import Weights

_GAIN = 2.0**15


def experts_of(model: nn.Module) -> dict[str, Any]:
    """By path, the modules that use transformers' experts interface."""
    return {path: module for path, module in model.named_modules() if hasattr(module, "is_concatenated")}


def check_experts(module: Any) -> None:
    """The plain forward runs on our op too, so the comparison at the load cannot find any of this."""
    x = torch.linspace(-20, 20, 9, device="cpu")
    if not (
        {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
        and (module.is_concatenated, module.is_transposed) == (True, False)
        and not getattr(module, "has_post_expert_norm", False)
        and type(module)._apply_gate is _default_apply_gate
        and torch.allclose(module.act_fn(x), nn.functional.silu(x))
    ):
        raise Unsupported("has experts that are not plain SwiGLU layers")


class RoutedExperts(nn.Module):
    def __init__(self, module: Any, weights: Weights, ops: OpTable) -> None:
        super().__init__()
        count, width, inner = module.down_proj.shape
        self._ops = ops
        _, self._gate_up, self._down = read_experts(weights, count, width, inner)
        # The op normalises, and the class has done so already. This norm changes nothing: its eps swamps
        # any mean square, and its gain undoes the eps.
        self._no_norm = Norm(
            torch.full((width,), _GAIN, dtype=weights.dtype, device=weights.device), _GAIN**2
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing = Routing(top_k_index.long().contiguous(), top_k_weights.float().contiguous())
        self._ops.note_routes(routing.ids)
        x = hidden_states.to(self._no_norm.weight.dtype).contiguous()
        return self._ops.experts(x, self._no_norm, routing, self._gate_up, self._down, None)
