"""The events and settings of a session's audio input. A session that only speaks reads none of them."""

import base64
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from omnihal.models.protocols.transcription import TranscriptionOptions
from omnihal.server.errors import ApiError
from omnihal.server.realtime.events import SAMPLE_RATE, Id
from omnihal.server.schema import Items, Schema
from omnihal.server.speech.fields import SAMPLE_RATES

_Milliseconds = Annotated[int, Field(ge=0, le=10_000)]
_SILENCE_MS = {"low": 1500, "medium": 800, "auto": 800, "high": 400}
"""By the eagerness of `semantic_vad`. No model here judges whether a sentence is over."""


class TurnDetection(Schema):
    type: Literal["server_vad", "semantic_vad", "none"] = "server_vad"
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
    prefix_padding_ms: _Milliseconds = 300
    silence_duration_ms: _Milliseconds = 500
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: None = None

    @property
    def silence_ms(self) -> int:
        return _SILENCE_MS[self.eagerness] if self.type == "semantic_vad" else self.silence_duration_ms


class Transcription(Schema):
    model: Id | None = None
    language: Id | None = None
    languages: Items[Id] = []  # noqa: RUF012
    prompt: Annotated[str, Field(max_length=16_384)] = ""
    keywords: Annotated[Items[Id], Field(max_length=256)] = []  # noqa: RUF012
    temperature: float | None = None
    max_tokens: int | None = None

    def options(self) -> TranscriptionOptions:
        """Of several languages, the model finds which is spoken."""
        return {
            "language": self.language or (self.languages[0] if len(self.languages) == 1 else None),
            "prompt": " ".join(filter(None, [", ".join(self.keywords), self.prompt])) or None,
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
        }


class _Format(Schema):
    type: Literal["audio/pcm"] = "audio/pcm"
    rate: Literal[SAMPLE_RATES] = SAMPLE_RATE  # type: ignore[valid-type]


class Input(Schema):
    format: _Format = _Format()
    transcription: Transcription = Transcription()
    turn_detection: TurnDetection = TurnDetection()

    @model_validator(mode="before")
    @classmethod
    def _null_is_none(cls, data: Any) -> Any:
        """Everywhere else, null is the same as leaving a field out."""
        if isinstance(data, dict) and data.get("turn_detection", ...) is None:
            return data | {"turn_detection": {"type": "none"}}
        return data

    def over(self, earlier: "Input") -> "Input":
        return earlier.model_copy(update={name: getattr(self, name) for name in self.model_fields_set})

    def resource(self) -> dict[str, Any]:
        off = {"turn_detection": None} if self.turn_detection.type == "none" else {}
        return self.model_dump(exclude_none=True) | off


class _Audio(Schema):
    input: Input = Input()


class _Session(Schema):
    audio: _Audio = _Audio()


class InputUpdate(Schema):
    """The part of `session.update` that a listener takes."""

    session: _Session


class Append(Schema):
    audio: str


def read_pcm(encoded: str) -> bytes:
    try:
        pcm = base64.b64decode(encoded, validate=True)
    except ValueError:
        raise ApiError(400, "audio is not base64", param="audio") from None
    if pcm.startswith((b"RIFF", b"OggS", b"fLaC", b"\x1aE\xdf\xa3")):
        message = "audio is a file; send bare 16-bit mono samples, or post it to /v1/audio/transcriptions"
        raise ApiError(400, message, param="audio")
    return pcm
