"""Text decoders: Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from omnihal.models.text.decoder import MODEL_TYPES
from omnihal.models.text.processor import TextProcessor
from omnihal.models.text.sizes import SIZES

__all__ = ["MODEL_TYPES", "SIZES", "TextProcessor"]
