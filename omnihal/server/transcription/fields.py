"""The fields of a transcription's form. Ranges are the library's to check."""

import re
from typing import Any, Literal

from pydantic import Field, model_validator

from omnihal.models.protocols.transcription import TranscriptionOptions
from omnihal.server.errors import ApiError
from omnihal.server.schema import Items, Schema, Seed
from omnihal.server.unsupported import TRANSCRIPTION, UNSUPPORTED, refuse_unsupported

OPENAI_MODELS = re.compile(r"whisper-1|gpt-([\w.]+-)*(transcribe|whisper)(-[\w.]+)*")
TEXTS = ("model", "prompt", "language", "languages", "keywords")
"""They stay strings, even if they read as JSON."""
_TIMED = ("srt", "vtt", "verbose_json")


class TranscriptionBody(Schema):
    """The recording is uploaded beside these, as `file`."""

    model: str | None = None
    language: str | None = None
    languages: Items[str] = Field([])
    prompt: str = ""
    keywords: Items[str] = Field([])
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: Items[Literal["segment"]] = Field([])
    temperature: float | None = None
    seed: Seed = None
    max_tokens: int | None = None
    stream: bool = False

    @classmethod
    def gathered(cls, data: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(data, TRANSCRIPTION)
        for name in ("languages", "keywords", "timestamp_granularities"):
            if not isinstance(data.setdefault(name, []), list):
                data[name] = [data[name]]
        if "word" in data["timestamp_granularities"]:
            raise _unsupported("timestamp_granularities", "words are not timed here; ask for segment")
        if data.get("response_format") == "diarized_json":
            raise _unsupported("response_format", "diarized_json is not supported here; use verbose_json")
        return data

    @model_validator(mode="after")
    def _agree(self) -> "TranscriptionBody":
        if len(self.languages) + bool(self.language) > 1:
            raise _unsupported("languages", "name one language, or none to have it detected")
        if self.stream and self.response_format in _TIMED:
            raise ApiError(400, f"a stream has only text, not {self.response_format}", param="stream")
        if self.timestamp_granularities and self.response_format not in _TIMED:
            message = "timestamp_granularities needs response_format to be verbose_json"
            raise ApiError(400, message, param="timestamp_granularities")
        return self

    def options(self, translate: bool) -> TranscriptionOptions:
        return {
            "language": next(iter(self.languages), self.language),
            "timestamps": self.response_format in _TIMED,
            "translate": translate,
            "prompt": f"{self.prompt} {', '.join(self.keywords)}",
            "temperature": self.temperature,
            "seed": self.seed,
            "max_tokens": self.max_tokens,
        }


def _unsupported(param: str, message: str) -> ApiError:
    return ApiError(400, message, param=param, code=UNSUPPORTED)
