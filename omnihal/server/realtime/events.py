"""The events that clients send to `/v1/realtime`. Those of audio input are in `input_events`."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from omnihal.server.cache_salt import CallerFields
from omnihal.server.errors import ApiError
from omnihal.server.schema import Items, Schema, Seed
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
    "input_audio_format": "audio.input.format",
    "input_audio_transcription": "audio.input.transcription",
    "turn_detection": "audio.input.turn_detection",
    "modalities": "output_modalities",
    "max_response_output_tokens": "max_output_tokens",
}
_NEEDED = {
    "message": {"role", "content"},
    "function_call": {"name", "arguments"},
    "function_call_output": {"call_id", "output"},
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


class _Sampling(Schema):
    """Of a reply's text. OpenAI has no such field."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: Seed = None
    ignore_eos: bool | None = None


class Settings(Schema, CallerFields):
    """What a session and a response both take."""

    audio: _Audio = _Audio()
    instructions: str | None = None
    """The text model's system prompt. A text that is read aloud ignores it."""
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31)] | Literal["inf"] | None = None
    output_modalities: Annotated[Items[Literal["audio", "text"]], Field(min_length=1)] = ["audio"]  # noqa: RUF012
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    sampling: _Sampling = _Sampling()

    @classmethod
    def gathered(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name, place in _BETA_NAMES.items():
            if name in data:
                raise ApiError(400, f"{name} is of the beta API; set {place} instead", param=name)
        return data

    def caller(self) -> dict[str, Any]:
        """The fields that name a caller, which hold here as they do in `audio.output`."""
        return self.model_dump(include=set(CallerFields.model_fields), exclude_none=True)


class _Session(Settings):
    type: Literal["realtime", "transcription"] = "realtime"
    model: Id | None = None


class _Content(Schema):
    type: Literal["input_text", "input_audio", "output_text", "output_audio", "text"]
    text: str = ""
    transcript: str = ""
    audio: str | None = None


class Item(Schema):
    type: Literal["message", "function_call", "function_call_output"] = "message"
    id: Id | None = None
    role: Literal["user", "system", "assistant"] = "user"
    content: Items[_Content] = []  # noqa: RUF012
    call_id: Id | None = None
    name: Id | None = None
    arguments: str = ""
    output: str = ""

    @model_validator(mode="after")
    def _is_whole(self) -> "Item":
        if missing := _NEEDED[self.type] - self.model_fields_set:
            raise ValueError(f"a {self.type} needs {min(missing)}")
        if self.audio is not None and len(self.content) > 1:
            raise ValueError("send audio as an item of its own")
        return self

    @property
    def audio(self) -> str | None:
        """The user's, in base64."""
        heard = (part.audio for part in self.content if part.type == "input_audio" and not part.transcript)
        return next(heard, None)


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


class OfItem(Schema):
    item_id: Id


class ItemTruncate(OfItem):
    content_index: Literal[0] = 0
    audio_end_ms: Annotated[int, Field(ge=0, lt=2**31)]


class ResponseCreate(Schema):
    response: Response = Response()


class ResponseCancel(Schema):
    response_id: Id | None = None
