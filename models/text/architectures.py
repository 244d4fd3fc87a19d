"""What each built-in kind of decoder makes of its config.json, as transformers reads it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from omnihal.models.transformer import TransformerConfig
from omnihal.runtime.layers.experts import ExpertsConfig
from omnihal.runtime.loading.config import Config

_FULL, _SLIDING = "full_attention", "sliding_attention"


class Architecture(NamedTuple):
    name: str
    """Its class in transformers."""
    read: Callable[[Config], TransformerConfig]
    context: int
    """Where the config states none."""


def _llama(config: Config) -> TransformerConfig:
    # transformers gives Llama's cache a window, and not its mask.
    context = config.integer("max_position_embeddings", 2048)
    if not config.has("layer_types") and config.integer("sliding_window", context) < context:
        config.refuse("sliding_window", "which omnihal does not implement for Llama")
    return replace(TransformerConfig.read(config), mlp_bias=config.flag("mlp_bias"))


def _mistral(config: Config) -> TransformerConfig:
    stack = replace(TransformerConfig.read(config, windowed=True), qkv_bias=False, out_bias=False)
    return _with_window(stack, config, True, 0)


def _qwen2(config: Config) -> TransformerConfig:
    stack = replace(TransformerConfig.read(config, windowed=True), qkv_bias=True, out_bias=False)
    return _with_qwens_window(stack, config)


def _qwen3(config: Config) -> TransformerConfig:
    stack = replace(TransformerConfig.read(config, head_dim=128, windowed=True), head_norms=("norm",))
    return _with_qwens_window(stack, config)


def _qwen3_moe(config: Config) -> TransformerConfig:
    stack, switched_on = TransformerConfig.read(config, windowed=True), config.flag("use_sliding_window")
    config.only("layer_types", [_SLIDING if switched_on else _FULL] * stack.layers)
    count = config.integer("num_local_experts", config.integer("num_experts", 128, low=0), low=0)
    step, dense = config.integer("decoder_sparse_step", 1), config.integers("mlp_only_layers", ())
    if count and (layers := frozenset(range(step - 1, stack.layers, step)).difference(dense)):
        if (chosen := config.integer("num_experts_per_tok", 8)) > count:
            config.refuse("num_experts_per_tok", f"and a layer has only {count} experts")
        inner, renormalise = config.integer("moe_intermediate_size", 768), config.flag("norm_topk_prob")
        stack = replace(stack, experts=ExpertsConfig(count, chosen, inner, renormalise, layers))
    return _with_window(replace(stack, head_norms=("norm",)), config, switched_on, 0)


def _with_qwens_window(stack: TransformerConfig, config: Config) -> TransformerConfig:
    first = config.integer("max_window_layers", 28, low=0)
    return _with_window(stack, config, config.flag("use_sliding_window"), first)


def _with_window(
    stack: TransformerConfig, config: Config, switched_on: bool, first: int
) -> TransformerConfig:
    """The layers from `first` on have it, unless layer_types says which. A null window is none at all."""
    has_window = switched_on and config.values.get("sliding_window", 4096) is not None
    kinds = [_SLIDING if has_window and layer >= first else _FULL for layer in range(stack.layers)]
    if config.has("layer_types"):
        kinds = config.values["layer_types"]
        if (
            not isinstance(kinds, list)
            or not len(kinds) == kinds.count(_FULL) + kinds.count(_SLIDING) == stack.layers
        ):
            config.refuse(
                "layer_types", f"which is not {_FULL} or {_SLIDING} for each of {stack.layers} layers"
            )
    if _SLIDING not in kinds:
        return stack
    if not has_window:
        config.refuse("layer_types", "and no sliding_window is in use")
    full = frozenset(layer for layer, kind in enumerate(kinds) if kind == _FULL)
    return replace(stack, window=config.integer("sliding_window", 4096), full_layers=full)


ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", _llama, 2048),
    "mistral": Architecture("MistralForCausalLM", _mistral, 131_072),
    "qwen2": Architecture("Qwen2ForCausalLM", _qwen2, 32_768),
    "qwen3": Architecture("Qwen3ForCausalLM", _qwen3, 32_768),
    "qwen3_moe": Architecture("Qwen3MoeForCausalLM", _qwen3_moe, 32_768),
}
"""By `model_type`."""
