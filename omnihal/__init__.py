"""Speech, text and image inference on any accelerator. Start with `omnihal.load`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omnihal.image.results import Picture, PictureChunk
    from omnihal.model import AsyncModel, Model, load
    from omnihal.platforms.errors import DeviceUnavailable, Error
    from omnihal.runtime.errors import Asleep, CheckpointError, InvalidRequest, NonFiniteLogits
    from omnihal.runtime.messages import Stats
    from omnihal.speech.results import Speech, SpeechChunk
    from omnihal.speech.voices import Voice, Voices
    from omnihal.text.results import Logprobs, Text, TextChunk, ToolCall
    from omnihal.transcription.results import Segment, Transcript, TranscriptChunk

__version__ = "0.1.0"

__all__ = [
    "Asleep",
    "AsyncModel",
    "CheckpointError",
    "DeviceUnavailable",
    "Error",
    "InvalidRequest",
    "Logprobs",
    "Model",
    "NonFiniteLogits",
    "Picture",
    "PictureChunk",
    "Segment",
    "Speech",
    "SpeechChunk",
    "Stats",
    "Text",
    "TextChunk",
    "ToolCall",
    "Transcript",
    "TranscriptChunk",
    "Voice",
    "Voices",
    "load",
]

# Each name is imported when it is first used, so that the command line starts without torch.
_HOMES = {
    "omnihal.image.results": ("Picture", "PictureChunk"),
    "omnihal.model": ("AsyncModel", "Model", "load"),
    "omnihal.platforms.errors": ("DeviceUnavailable", "Error"),
    "omnihal.speech.results": ("Speech", "SpeechChunk"),
    "omnihal.speech.voices": ("Voice", "Voices"),
    "omnihal.text.results": ("Logprobs", "Text", "TextChunk", "ToolCall"),
    "omnihal.transcription.results": ("Segment", "Transcript", "TranscriptChunk"),
    "omnihal.runtime.errors": ("Asleep", "CheckpointError", "InvalidRequest", "NonFiniteLogits"),
    "omnihal.runtime.messages": ("Stats",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'omnihal' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
