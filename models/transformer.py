"""The decoder stack that Llama, Qwen2, Qwen3, and the speech and image models share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from omnihal.models.rotary import Rotary, RotaryConfig
from omnihal.platforms.ops.paged_batch import HeadNorms, KVCache, PagedBatch, Rope
from omnihal.platforms.ops.projection import Norm
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.config import Config
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.linear import ColumnLinear, RowLinear
from omnihal.runtime.pipeline import AttentionShape
from omnihal.runtime.weights import Weights

# Far above any released model's. A size is checked before it sets the length of a loop or of a tensor.
MOST_LAYERS = MOST_HEADS = MOST_HEAD_DIM = 1024
MOST_WIDTH = 2**18


@dataclass(frozen=True)
class TransformerConfig:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rotary: RotaryConfig
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: tuple[str, ...] = ()
    """What follows q_ and k_ in the name of each norm that a piece of a head has."""
    layer_scales: bool = False
    window: int | None = None
    suffix: str = ""
    """Ends each module's name, where a checkpoint's layers hold several sets of weights."""

    @staticmethod
    def read(config: Config, head_dim: int | None = None) -> "TransformerConfig":
        """`head_dim` is the family's default, if that is not the width over the heads."""
        config.only("hidden_act", "silu", "swish")
        config.only("quantization_config")
        config.only("use_sliding_window", False)
        layers = config.integer("num_hidden_layers", below=MOST_LAYERS + 1)
        width = config.integer("hidden_size", below=MOST_WIDTH + 1)
        mlp_width = config.integer("intermediate_size", below=MOST_WIDTH + 1)
        config.only("layer_types", ["full_attention"] * layers)
        heads = config.integer("num_attention_heads", below=MOST_HEADS + 1)
        kv_heads = config.integer("num_key_value_heads", heads)
        if heads % kv_heads:
            config.refuse("num_key_value_heads", f"which does not divide the {heads} heads")
        head_dim = config.integer("head_dim", head_dim or width // heads, below=MOST_HEAD_DIM + 1)
        if head_dim % 2:
            config.refuse("head_dim", "and RoPE needs heads of an even size")
        sizes = (layers, width, mlp_width, heads, kv_heads, head_dim)
        bias = config.flag("attention_bias")
        return TransformerConfig(
            *sizes, config.number("rms_norm_eps", 1e-6), RotaryConfig.read(config), bias, bias
        )

    @property
    def weight_count(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.layers * self.width * (attention + 3 * self.mlp_width)

    def check_split(self, ranks: int) -> None:
        """Each rank takes an equal share of the heads and the MLP. Several may have the same KV head."""
        counts = [
            count
            for count in range(1, self.heads + 1)
            if self.heads % count == self.mlp_width % count == 0
            and (self.kv_heads % count == 0 or count % self.kv_heads == 0)
        ]
        if ranks not in counts:
            raise InvalidRequest(
                f"tensor_parallel is {ranks}, and this model's {self.heads} heads, {self.kv_heads} KV heads "
                f"and MLP of {self.mlp_width} do not split that way; choose from: {str(counts)[1:-1]}"
            )


class Layer:
    def __init__(self, config: TransformerConfig, weights: Weights, ops: OpTable) -> None:
        def norm(name: str) -> Norm:
            return Norm(weights.take(f"{name}{suffix}.weight", width), config.eps)

        def head_norm(side: str) -> Tensor:
            names = [f"{side}_{name}{suffix}.weight" for name in config.head_norms]
            return torch.cat([attention.take(name, dim // len(names)) for name in names])

        def scale(name: str) -> Tensor | None:
            return (weights / name).take("scale", width, dtype=torch.float32) if config.layer_scales else None

        width, inner, dim, suffix = config.width, config.mlp_width, config.head_dim, config.suffix
        q, kv = config.heads * dim, config.kv_heads * dim
        attention, mlp = weights / "self_attn", weights / f"mlp{suffix}"
        self._ops = ops
        self.attention_norm, self.mlp_norm = norm("input_layernorm"), norm("post_attention_layernorm")
        parts = {f"q_proj{suffix}": q, f"k_proj{suffix}": kv, f"v_proj{suffix}": kv}
        self.qkv = ColumnLinear(attention, ops, width, parts, config.qkv_bias, unit=dim)
        self.head_norms = None
        if config.head_norms:
            self.head_norms = HeadNorms(head_norm("q"), head_norm("k"), config.eps, len(config.head_norms))
        self.out = RowLinear(
            attention / f"o_proj{suffix}", ops, q, width, config.out_bias, scale("self_attn_layer_scale")
        )
        parts = {"gate_proj": inner, "up_proj": inner}
        self.gate_up = ColumnLinear(mlp, ops, width, parts, config.mlp_bias, gated=True)
        self.down = RowLinear(mlp / "down_proj", ops, inner, width, config.mlp_bias, scale("mlp_layer_scale"))
        attention.leave("rotary_emb.inv_freq", "it follows from the config")

    def __call__(self, x: Tensor, rope: Rope, cache: KVCache, batch: PagedBatch) -> Tensor:
        qkv = self.qkv(x, self.attention_norm)
        x = self.out(self._ops.self_attention(qkv, self.head_norms, rope, cache, batch), residual=x)
        return self.down(self.gate_up(x, self.mlp_norm), residual=x)


class Transformer:
    def __init__(self, config: TransformerConfig, weights: Weights, ops: OpTable) -> None:
        self.layers = [Layer(config, weights / "layers" / index, ops) for index in range(config.layers)]
        self.norm = Norm(weights.take(f"norm{config.suffix}.weight", config.width), config.eps)
        self.rotary = Rotary(config.rotary, config.head_dim, weights.device)
        ranks = weights.shards.size
        sizes = (config.layers, config.heads // ranks, max(config.kv_heads // ranks, 1), config.head_dim)
        slices = self.rotary.slices if len(self.rotary.slices) > 1 else ()
        self.attention = AttentionShape(
            *sizes, weights.dtype, weights.device, len(config.head_norms), config.window, slices
        )

    def __call__(self, x: Tensor, rope: Rope, caches: Sequence[KVCache], batch: PagedBatch) -> Tensor:
        """Stops short of `norm`, which the caller fuses into its head, for just the rows that it needs.

        It runs as many layers as there are caches. One is enough for a warm-up to settle the kernels.
        """
        for layer, cache in zip(self.layers[: len(caches)], caches, strict=True):
            x = layer(x, rope, cache, batch)
        return x
