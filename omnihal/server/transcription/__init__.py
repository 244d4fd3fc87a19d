"""The routes that turn speech into text."""

from omnihal.server.transcription.fields import OPENAI_MODELS
from omnihal.server.transcription.routes import router

__all__ = ["OPENAI_MODELS", "router"]
