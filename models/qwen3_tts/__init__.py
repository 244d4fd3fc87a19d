"""Qwen3-TTS, the 12 Hz family: a talker and a code predictor choose frames, and a codec voices them."""

from omnihal.models.qwen3_tts.processor import SpeechProcessor
from omnihal.models.qwen3_tts.sizes import SIZES

MODEL_TYPE = "qwen3_tts"

__all__ = ["MODEL_TYPE", "SIZES", "SpeechProcessor"]
