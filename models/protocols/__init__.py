"""What a family can do: write, speak, draw or transcribe. The API, server and commands know only this.

A family's processor derives from one or more of `Writes`, `Speaks`, `Draws` and `Transcribes`.
"""

from omnihal.models.protocols.image import Draws
from omnihal.models.protocols.processor import Processor
from omnihal.models.protocols.speech import Speaks
from omnihal.models.protocols.text import Writes
from omnihal.models.protocols.transcription import Transcribes
from omnihal.runtime.errors import InvalidRequest

__all__ = [
    "Draws",
    "Processor",
    "Speaks",
    "Transcribes",
    "Writes",
    "as_painter",
    "as_speaker",
    "as_transcriber",
    "as_writer",
    "cannot",
]

_USES: dict[type, tuple[str, str]] = {
    Writes: ("writes text", "generate"),
    Speaks: ("speaks", "speak"),
    Draws: ("draws", "image"),
    Transcribes: ("transcribes", "transcribe"),
}


def cannot(processor: Processor, verb: str) -> InvalidRequest:
    """The error for a call that this model lacks, which names those that it has."""
    does, calls = zip(*(use for ability, use in _USES.items() if isinstance(processor, ability)), strict=True)
    return InvalidRequest(f"this model does not {verb}, it {' and '.join(does)}; use {' or '.join(calls)}")


def as_writer(processor: Processor) -> Writes:
    if not isinstance(processor, Writes):
        raise cannot(processor, "write text")
    return processor


def as_speaker(processor: Processor) -> Speaks:
    if not isinstance(processor, Speaks):
        raise cannot(processor, "speak")
    return processor


def as_transcriber(processor: Processor) -> Transcribes:
    if not isinstance(processor, Transcribes):
        raise cannot(processor, "transcribe")
    return processor


def as_painter(processor: Processor) -> Draws:
    if not isinstance(processor, Draws):
        raise cannot(processor, "draw")
    return processor
