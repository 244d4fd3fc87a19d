"""The decoder stack that the text, speech and image models share."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from omnihal.models.rotary import Rotary, RotaryConfig
from omnihal.platforms.ops.paged_batch import HeadNorms, KVCache, PackedBatch, PagedBatch, Rope
from omnihal.platforms.ops.projection import Norm
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.layers.experts import Experts, ExpertsConfig
from omnihal.runtime.layers.linear import ColumnLinear, RowLinear, form
from omnihal.runtime.layers.pipeline import AttentionShape
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import Weights
from omnihal.runtime.settings import Settings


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
    full_layers: frozenset[int] = frozenset()
    """Those that the window does not apply to."""
    experts: ExpertsConfig | None = None
    first_layer: int = 0
    """The checkpoint's number for layer 0, in a stage of a pipeline."""

    @staticmethod
    def read(config: Config, head_dim: int | None = None, windowed: bool = False) -> "TransformerConfig":
        """`head_dim` is the family's default, if that is not the width over the heads.

        The keys of a sliding window are refused, unless the family is `windowed` and reads them itself.
        """
        config.only("hidden_act", "silu", "swish")
        if config.prefix:  # The loader reads only the file's own.
            config.only("quantization_config")
        layers = config.integer("num_hidden_layers")
        width = config.integer("hidden_size")
        mlp_width = config.integer("intermediate_size")
        if not windowed:
            config.only("use_sliding_window", False)
            config.only("layer_types", ["full_attention"] * layers)
        heads = config.integer("num_attention_heads")
        kv_heads = config.integer("num_key_value_heads", heads)
        if heads % kv_heads:
            config.refuse("num_key_value_heads", f"which does not divide the {heads} heads")
        head_dim = config.integer("head_dim", head_dim or width // heads)
        if head_dim % 2:
            config.refuse("head_dim", "and RoPE needs heads of an even size")
        sizes = (layers, width, mlp_width, heads, kv_heads, head_dim)
        bias = config.flag("attention_bias")
        return TransformerConfig(
            *sizes, config.number("rms_norm_eps", 1e-6), RotaryConfig.read(config), bias, bias
        )

    @property
    def weight_count(self) -> int:
        """Of all the matrices, which memory must hold."""
        return self._weights_with(self.experts.count if self.experts else 0)

    @property
    def weights_per_token(self) -> int:
        """Of the matrices that one token meets."""
        return self._weights_with(self.experts.chosen if self.experts else 0)

    def _weights_with(self, experts: int) -> int:
        rows = self.layers * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp_width)
        if mixture := self.experts:
            rows += len(mixture.layers) * (mixture.count + 3 * (experts * mixture.inner - self.mlp_width))
        return rows * self.width

    def experts_of(self, layer: int) -> ExpertsConfig | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def only(self, layers: range) -> "TransformerConfig":
        """The stack of just those layers."""

        def among(numbers: frozenset[int]) -> frozenset[int]:
            return frozenset(number - layers.start for number in numbers if number in layers)

        experts = replace(self.experts, layers=among(self.experts.layers)) if self.experts else None
        return replace(
            self,
            layers=len(layers),
            full_layers=among(self.full_layers),
            experts=experts,
            first_layer=layers.start,
        )

    def check_split(self, settings: Settings) -> None:
        stages, lengths = settings.pipeline_parallel, settings.pipeline_layers
        if stages > self.layers:
            raise InvalidRequest(f"pipeline_parallel is {stages}, and this model has {self.layers} layers")
        if lengths and sum(lengths) != self.layers:
            raise InvalidRequest(
                f"pipeline_layers add up to {sum(lengths)}, and this model has {self.layers}"
            )
        experts = self.experts.count if self.experts and self.experts.layers else 0
        if settings.expert_parallel > experts:
            settings.refuse_ranks(
                f"this model has {experts or 'no'} experts; use tensor_parallel", "expert_parallel"
            )
        self._check_shards(settings.tensor_parallel, settings.expert_parallel)

    def _check_shards(self, tensor_parallel: int, expert_parallel: int) -> None:
        """Both kinds of rank take an equal share of the heads and each dense MLP, and only the first kind of
        an expert. Several may have the same KV head."""
        mixtures = set(map(self.experts_of, range(self.layers))) if self.experts else {None}

        def splits(pieces: int, runs: int) -> bool:
            ranks = pieces * runs
            mlps = all((m.inner % pieces if m else self.mlp_width % ranks) == 0 for m in mixtures)
            return (
                mlps
                and self.heads % ranks == 0
                and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)
            )

        if splits(tensor_parallel, expert_parallel):
            return
        name, ranks = "tensor_parallel", tensor_parallel
        counts = [count for count in range(1, self.heads + 1) if splits(count, 1)]
        if tensor_parallel in counts:
            name, ranks = "expert_parallel", expert_parallel
            counts = [count for count in range(1, self.heads + 1) if splits(tensor_parallel, count)]
        inners = sorted({experts.inner if experts else self.mlp_width for experts in mixtures})
        raise InvalidRequest(
            f"{name} is {ranks}, and this model's {self.heads} heads, {self.kv_heads} KV heads and MLP of "
            f"{' and '.join(map(str, inners))} do not split that way; choose from: {str(counts)[1:-1]}"
        )


class Layer:
    def __init__(self, config: TransformerConfig, weights: Weights, ops: OpTable, index: int) -> None:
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
        mixture = config.experts_of(index)
        self.experts = Experts(mixture, mlp, ops, width) if mixture else None
        if mixture is None:
            parts, bias = {"gate_proj": inner, "up_proj": inner}, config.mlp_bias
            self.gate_up = ColumnLinear(mlp, ops, width, parts, bias, gated=True)
            self.down = RowLinear(mlp / "down_proj", ops, inner, width, bias, scale("mlp_layer_scale"))
        attention.leave("rotary_emb.inv_freq", "it follows from the config")

    @property
    def form(self) -> Hashable:
        """A checkpoint may quantise its layers differently, and an adapter may change only some."""
        if self.experts:
            return (
                self.qkv.form,
                self.out.form,
                "experts",
                form(self.experts.gate_up),
                form(self.experts.down),
            )
        return self.qkv.form, self.out.form, self.gate_up.form, self.down.form

    def attend(self, x: Tensor, rope: Rope, cache: KVCache, batch: PagedBatch | PackedBatch) -> Tensor:
        return self._ops.self_attention(self.qkv(x, self.attention_norm), self.head_norms, rope, cache, batch)

    def finish(self, x: Tensor, attended: Tensor, overwrite: bool) -> Tensor:
        """The part that treats each token alone. With `overwrite`, the result may take the memory of `x`."""
        x = self.out(attended, x, overwrite)
        if self.experts:
            return self.experts(x, self.mlp_norm, self.experts.route(x, self.mlp_norm))
        return self.down(self.gate_up(x, self.mlp_norm), x, overwrite=True)


class Transformer:
    def __init__(self, config: TransformerConfig, weights: Weights, ops: OpTable) -> None:
        self.layers = [
            Layer(config, weights / "layers" / (config.first_layer + at), ops, at)
            for at in range(config.layers)
        ]
        self.norm = Norm(weights.take(f"norm{config.suffix}.weight", config.width), config.eps)
        kinds = [(at in config.full_layers, layer.form) for at, layer in enumerate(self.layers)]
        self.warm_up_layers = 1 + max(map(kinds.index, kinds))
        """How many of the first layers it takes to meet every kind of attention and of product."""
        self.rotary = Rotary(config.rotary, config.head_dim, weights.device)
        ranks = weights.shards.size
        sizes = (config.layers, config.heads // ranks, max(config.kv_heads // ranks, 1), config.head_dim)
        slices = self.rotary.slices if len(self.rotary.slices) > 1 else ()
        norms = len(config.head_norms)
        self.attention = AttentionShape(
            *sizes,
            weights.dtype,
            weights.device,
            norms,
            config.window,
            slices,
            full_layers=config.full_layers,
        )

    def __call__(
        self,
        x: Tensor,
        rope: Rope,
        caches: Sequence[KVCache],
        batch: PagedBatch | PackedBatch,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Stops short of `norm`, which the caller fuses into its head, for just the rows that it needs.

        It runs as many layers as there are caches. A warm-up needs only `warm_up_layers` of them.
        With `rows`, the last layer stores every token's keys and values, and finishes only those tokens.
        """
        for index, layer in enumerate(self.layers[: len(caches)]):
            attended = layer.attend(x, rope, caches[index], batch)
            if rows is not None and index == len(caches) - 1:
                x, attended = x.index_select(0, rows), attended.index_select(0, rows)
            x = layer.finish(x, attended, overwrite=index > 0)  # The first x is the caller's.
        return x
