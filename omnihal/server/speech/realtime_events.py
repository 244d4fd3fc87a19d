"""The events that clients send to `/v1/realtime`, as far as they bear on speech."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from omnihal.server.errors import ApiError
from omnihal.server.schema import Items, Schema
from omnihal.server.speech.fields import SpeechFields

SAMPLE_RATE = 24_000
LONGEST_ID = 512
MAX_METADATA_CHARACTERS = 16_384

Id = Annotated[str, Field(max_length=LONGEST_ID)]
_BETA_NAMES = {
    "voice": "audio.output.voice",
    "speed": "audio.output.speed",
    "temperature": "audio.output.temperature",
    "output_audio_format": "audio.output.format",
    "modalities": "output_modalities",
    "max_response_output_tokens": "max_output_tokens",
}


class _Format(Schema):
    type: Literal["audio/pcm"] = "audio/pcm"


class _Output(SpeechFields):
    """Every speech field may stand beside OpenAI's `voice` and `speed`."""

    format: _Format | None = None
    response_format: Literal["pcm"] | None = None

    @classmethod
    def gathered(cls, data: dict[str, Any]) -> dict[str, Any]:
        rate = data["format"].get("rate") if isinstance(data.get("format"), dict) else None
        if rate is not None and data.setdefault("sample_rate", rate) != rate:
            raise ApiError(400, "format.rate and sample_rate disagree; send one of them", param="sample_rate")
        return super().gathered(data)


class _Audio(Schema):
    output: _Output = _Output()


class Settings(Schema):
    """What a session and a response both take."""

    audio: _Audio = _Audio()
    instructions: str | None = None
    """A prompt for a chat model. It is echoed, and changes nothing."""
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31)] | Literal["inf"] | None = None
    output_modalities: Items[str] = ["audio"]  # noqa: RUF012
    tools: list[Any] | None = None

    @classmethod
    def gathered(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name, place in _BETA_NAMES.items():
            if name in data:
                raise ApiError(400, f"{name} is of the beta API; set {place} instead", param=name)
        return data

    def check(self) -> None:
        if "audio" not in self.output_modalities:
            raise ApiError(400, "this model only speaks; ask for audio", param="output_modalities")
        if self.tools:
            raise ApiError(400, "this model only speaks, and calls no tools; leave them out", param="tools")


class _Session(Settings):
    type: Literal["realtime"] = "realtime"
    model: Id | None = None


class _Content(Schema):
    type: Literal["input_text", "output_text", "text"]
    text: str


class Item(Schema):
    type: Literal["message"] = "message"
    id: Id | None = None
    role: Literal["user", "system", "assistant"]
    content: Items[_Content]

    @property
    def words(self) -> str:
        """Only the user's are spoken."""
        return "\n".join(part.text for part in self.content).strip() if self.role == "user" else ""


class Response(Settings):
    conversation: Literal["auto", "none"] = "auto"
    input: Items[Item] | None = None
    metadata: dict[str, Any] | None = None
    """Only echoed."""

    @field_validator("metadata")
    @classmethod
    def _short(cls, metadata: dict[str, Any]) -> dict[str, Any]:
        if len(json.dumps(metadata, ensure_ascii=False, allow_nan=False)) > MAX_METADATA_CHARACTERS:
            raise ValueError(f"it is over {MAX_METADATA_CHARACTERS} characters as JSON; shorten it")
        return metadata


class SessionUpdate(Schema):
    session: _Session


class ItemCreate(Schema):
    item: Item
    previous_item_id: Id | None = None


class ResponseCreate(Schema):
    response: Response = Response()


class ResponseCancel(Schema):
    response_id: Id | None = None
