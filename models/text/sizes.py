"""The sizes of released text models, for random weights."""

from typing import Any


def _files(
    kind: str, layers: int, widths: tuple[int, int], heads: tuple[int, int, int], vocabulary: int, tied: bool
) -> dict[str, dict[str, Any]]:
    config = {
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
    return {"config.json": config}


SIZES = {
    "Qwen/Qwen3-0.6B": _files("qwen3", 28, (1024, 3072), (16, 8, 128), 151_936, tied=True),
    "Qwen/Qwen3-8B": _files("qwen3", 36, (4096, 12_288), (32, 8, 128), 151_936, tied=False),
    "SmolLM2-135M": _files("llama", 30, (576, 1536), (9, 3, 64), 49_152, tied=True),
    "tiny-text": _files("qwen3", 2, (64, 96), (4, 2, 16), 512, tied=False),
}
