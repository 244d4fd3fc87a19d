"""What Whisper's encoder and decoder share. Activations are [tokens, width]."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.layers.linear import ColumnLinear, RowLinear
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import Weights


@dataclass(frozen=True)
class StackConfig:
    layers: int
    width: int
    mlp_width: int
    heads: int
    positions: int

    @staticmethod
    def read(config: Config, side: str, positions: int) -> "StackConfig":
        width, heads = config.integer("d_model"), config.integer(f"{side}_attention_heads")
        if width % (2 * heads):
            config.refuse(f"{side}_attention_heads", f"which does not cut {width} into heads of an even size")
        layers, mlp_width = config.integer(f"{side}_layers"), config.integer(f"{side}_ffn_dim")
        return StackConfig(layers, width, mlp_width, heads, positions)

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    def weight_count(self, projections: int) -> int:
        return self.layers * self.width * (projections * self.width + 2 * self.mlp_width)


class LayerNorm:
    def __init__(self, weights: Weights, width: int) -> None:
        self.weight, self.bias = weights.take("weight", width), weights.take("bias", width)

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias)


class Attention:
    """An attention whose queries, keys and values are needed apart, with the norm before it."""

    def __init__(self, weights: Weights, ops: OpTable, name: str, width: int) -> None:
        self.norm = LayerNorm(weights / f"{name}_layer_norm", width)
        self.query, self.key, self.value = (
            ColumnLinear(weights / name, ops, width, {f"{part}_proj": width}, bias=part != "k")
            for part in "qkv"
        )
        self.out = RowLinear(weights / name / "out_proj", ops, width, width, bias=True)


class Mlp:
    def __init__(self, config: StackConfig, weights: Weights, ops: OpTable) -> None:
        self.norm = LayerNorm(weights / "final_layer_norm", config.width)
        self.up = ColumnLinear(weights, ops, config.width, {"fc1": config.mlp_width}, bias=True)
        self.down = RowLinear(weights / "fc2", ops, config.mlp_width, config.width, bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(self.norm(x))), x)
