"""`WS /v1/realtime`: a conversation, a transcription, or plain speech, in OpenAI's events."""

from omnihal.server.realtime.route import router

__all__ = ["router"]
