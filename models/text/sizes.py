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


_CONFIGS = {
    "Qwen/Qwen3-0.6B": decoder_config("qwen3", 28, (1024, 3072), (16, 8, 128), 151_936, tied=True),
    "Qwen/Qwen3-8B": decoder_config("qwen3", 36, (4096, 12_288), (32, 8, 128), 151_936, tied=False),
    "SmolLM2-135M": decoder_config("llama", 30, (576, 1536), (9, 3, 64), 49_152, tied=True),
    "tiny-text": decoder_config("qwen3", 2, (64, 96), (4, 2, 16), 512, tied=False),
}
SIZES = {name: {"config.json": config} for name, config in _CONFIGS.items()}
