"""The sizes of released text models, for random weights."""

from typing import Any


def decoder_config(
    kind: str, layers: int, widths: tuple[int, int], heads: tuple[int, int, int], vocabulary: int, tied: bool
) -> dict[str, Any]:
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": widths[0],
        "intermediate_size": widths[1],
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "rope_theta": 1e6 if kind == "qwen3" else 1e5,
        "max_position_embeddings": 40_960 if kind == "qwen3" else 8192,
    }


def _with_experts(config: dict[str, Any], count: int, chosen: int, inner: int) -> dict[str, Any]:
    sizes = {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": inner}
    return config | sizes | {"model_type": "qwen3_moe", "norm_topk_prob": True}


_TINY = decoder_config("qwen3", 2, (64, 96), (4, 2, 16), 512, tied=False)
_CONFIGS = {
    "Qwen/Qwen3-0.6B": decoder_config("qwen3", 28, (1024, 3072), (16, 8, 128), 151_936, tied=True),
    "Qwen/Qwen3-8B": decoder_config("qwen3", 36, (4096, 12_288), (32, 8, 128), 151_936, tied=False),
    "Qwen/Qwen3-30B-A3B": _with_experts(
        decoder_config("qwen3", 48, (2048, 6144), (32, 4, 128), 151_936, tied=False), 128, 8, 768
    ),
    "SmolLM2-135M": decoder_config("llama", 30, (576, 1536), (9, 3, 64), 49_152, tied=True),
    "tiny-text": _TINY,
    "tiny-moe": _with_experts(_TINY, 6, 2, 32),
}
SIZES = {name: {"config.json": config} for name, config in _CONFIGS.items()}
