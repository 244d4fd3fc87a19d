"""What a text model's calls return."""

from dataclasses import dataclass

from omnihal.runtime.messages import FinishReason


@dataclass(frozen=True)
class Text:
    text: str
    token_ids: list[int]
    """With the stop token, which `text` leaves out."""
    finish_reason: FinishReason


@dataclass(frozen=True)
class TextChunk:
    text: str
    """May be empty while a character is incomplete."""
    token_ids: list[int]
    finish_reason: FinishReason | None
    """Set on the last chunk."""
