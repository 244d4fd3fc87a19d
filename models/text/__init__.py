"""Text decoders: Llama, Qwen2 and Qwen3."""

from omnihal.models.text.decoder import MODEL_TYPES
from omnihal.models.text.front_end import TextFrontEnd, TextOptions
from omnihal.models.text.messages import MOST_MESSAGES, Prompt
from omnihal.models.text.sizes import SIZES

__all__ = ["MODEL_TYPES", "MOST_MESSAGES", "SIZES", "Prompt", "TextFrontEnd", "TextOptions"]
