"""The sizes of the released models, for random weights."""

from typing import Any

from omnihal.models.text.sizes import decoder_config


def _files(
    layers: int, widths: tuple[int, int, int], heads: tuple[int, int, int], vocabulary: int, pixel_head: bool
) -> dict[str, dict[str, Any]]:
    language = decoder_config("qwen3", layers, widths[:2], heads, vocabulary, tied=False) | {
        "rope_theta": 5e6,
        "rope_theta_hw": 1e4,
        "max_position_embeddings": 262_144,
    }
    config = {
        "model_type": "neo_chat",
        "llm_config": language,
        "vision_config": {"hidden_size": widths[2], "patch_size": 16},
        "use_pixel_head": pixel_head,
        "add_noise_scale_embedding": True,
        "noise_scale": 1.0,
        "noise_scale_base_image_seq_len": 64,
        "noise_scale_max_value": 16.0 if pixel_head else 8.0,
    }
    return {"config.json": config}


_RELEASED = (42, (4096, 12_288, 1024), (32, 8, 128), 151_936)
SIZES = {
    "sensenova/SenseNova-U1.6-8B-MoT": _files(*_RELEASED, pixel_head=True),
    "sensenova/SenseNova-U1.5-8B-MoT": _files(*_RELEASED, pixel_head=True),
    "sensenova/SenseNova-U1-8B-MoT": _files(*_RELEASED, pixel_head=False),
    "tiny-image": _files(2, (64, 96, 32), (4, 2, 32), 512, pixel_head=True),
}
