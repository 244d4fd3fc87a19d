"""What a transcription returns."""

from dataclasses import dataclass

from omnihal.models.protocols.transcription import Segment
from omnihal.transcription.transcript import Transcript

__all__ = ["Segment", "Transcript", "TranscriptChunk"]


@dataclass(frozen=True)
class TranscriptChunk:
    """What one window of the recording adds."""

    text: str
    """The chunks' pieces join into the transcript's text."""
    segments: tuple[Segment, ...]
    position: float
    """How many seconds of `duration` are done."""
    duration: float
    transcript: Transcript | None
    """Set on the last chunk."""
