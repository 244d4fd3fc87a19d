"""Whisper: speech to text."""

from omnihal.models.whisper.config import MODEL_TYPE
from omnihal.models.whisper.processor import WhisperProcessor
from omnihal.models.whisper.sizes import SIZES

__all__ = ["MODEL_TYPE", "SIZES", "WhisperProcessor"]
