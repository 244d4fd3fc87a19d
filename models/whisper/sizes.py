"""The sizes of released Whisper models, for random weights."""

from typing import Any

_MARKS = 108
"""The stop, the start, the languages and the tags."""


def _config(
    layers: tuple[int, int], width: int, heads: int, text_ids: int, lengths: tuple[int, int]
) -> dict[str, Any]:
    size = text_ids + _MARKS + lengths[0] + 1
    config: dict[str, Any] = {
        "model_type": "whisper",
        "d_model": width,
        "num_mel_bins": 128,
        "max_source_positions": lengths[0],
        "max_target_positions": lengths[1],
        "eos_token_id": text_ids,
        "decoder_start_token_id": text_ids + 1,
        "vocab_size": size,
        "begin_suppress_tokens": list(range(text_ids, size)),  # So a text is not all timestamps.
        "suppress_tokens": list(range(text_ids, text_ids + _MARKS)),  # So a text runs to its limit.
    }
    for side, count in zip(("encoder", "decoder"), layers, strict=True):
        config |= {f"{side}_layers": count, f"{side}_attention_heads": heads, f"{side}_ffn_dim": 4 * width}
    return config


_CONFIGS = {
    "openai/whisper-large-v3-turbo": _config((32, 4), 1280, 20, 50_257, (1500, 448)),
    "tiny-whisper": _config((1, 2), 32, 2, 2048, (350, 48)) | {"tie_word_embeddings": False},
}
SIZES = {name: {"config.json": config} for name, config in _CONFIGS.items()}
