"""The fields of a speech request, which every route reads. `translation` says what they do."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from omnihal.audio.encoding import FORMATS
from omnihal.models.protocols.speech import MAX_NOTE_CHARACTERS
from omnihal.server.cache_salt import CallerFields
from omnihal.server.errors import ApiError
from omnihal.server.schema import Items, Schema, Synonym, gather, unnested, without_nulls
from omnihal.server.speech.names import is_stock_voice
from omnihal.server.unsupported import SPEECH, UNSUPPORTED, refuse_unsupported

SAMPLE_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)  # mp3 and aac have them all.

_Name = Annotated[str, Field(max_length=1000)]
_Note = Annotated[str, Field(max_length=MAX_NOTE_CHARACTERS)]
_SYNONYMS = {"speaker": "voice", "instruct": "instructions"}
_LEAST_LENGTHS = ("min_new_tokens", "min_tokens")  # Clients send 0 to ask for nothing.
_NOT_OFFERED = {
    "word_timestamps": "the model does not align words to its audio",
    "suppress_bootstrap_silence": "the audio is sent as the model makes it",
    "stage_params": "set temperature, top_k and top_p, which hold for every stage",
    **dict.fromkeys(
        ("logprobs", "logprob_token_ids", "hidden_states"), "only the Python interface gives them"
    ),
}
OTHER_NAMES = (*_SYNONYMS, *_LEAST_LENGTHS, "references", "extra_params")
"""The other names that fields come under."""


class VoiceId(Schema):
    id: _Name


class SpeechFields(Schema, CallerFields):
    """Also takes `speaker`, `instruct`, `references` and `extra_params`, as other servers do."""

    model: _Name | None = None
    voice: _Name | VoiceId | None = None
    instructions: _Note | None = None
    language: _Name | None = None
    task_type: _Name | None = None
    ref_audio: str | None = Field(default=None, repr=False)
    ref_text: _Note | None = None
    x_vector_only_mode: bool | None = None
    speaker_embedding: Items[float] | None = Field(default=None, max_length=16_384)
    non_streaming_mode: bool | None = None

    response_format: str | None = Field(default=None, json_schema_extra={"enum": [*FORMATS, None]})
    sample_rate: Literal[SAMPLE_RATES] | None = None  # type: ignore[valid-type]
    speed: float | None = Field(default=None, ge=0.25, le=4)
    initial_codec_chunk_frames: int | None = Field(default=None, ge=0, le=1000)

    min_frames: int | None = Field(default=None, ge=1)
    max_frames: int | None = Field(default=None, ge=1)
    max_new_tokens: int | None = Field(default=None, ge=2)
    ignore_eos: bool | None = None
    seed: int | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    subtalker_dosample: bool | None = None
    subtalker_temperature: float | None = None
    subtalker_top_k: int | None = None
    subtalker_top_p: float | None = None

    @classmethod
    def gathered(cls, data: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(data, SPEECH)
        voice = data.get("voice")
        if data.get("speaker") and isinstance(voice, str) and is_stock_voice(voice):
            del data["voice"]
        others = [(other, name, data.get(other)) for other, name in _SYNONYMS.items()]
        others += [(other, "min_frames", data.get(other) or None) for other in _LEAST_LENGTHS]
        others += _from_references(data.get("references", []))
        names = {name: name for name in (*SpeechFields.model_fields, *_NOT_OFFERED)} | _SYNONYMS
        data = gather(data, others + unnested(data, "extra_params", names, SPEECH))
        for name, reason in _NOT_OFFERED.items():
            if data.get(name):
                raise ApiError(400, f"{name} is not supported: {reason}", param=name, code=UNSUPPORTED)
        return data

    @field_validator("response_format")
    @classmethod
    def _known_format(cls, name: str) -> str:
        if name.lower() not in FORMATS:
            raise ValueError(f"choose from: {', '.join(FORMATS)}")
        return name.lower()

    @property
    def voice_name(self) -> str | None:
        return (self.voice.id if isinstance(self.voice, VoiceId) else self.voice or "").strip() or None

    def over(self, defaults: "SpeechFields") -> "SpeechFields":
        """These fields, and those of `defaults` that they neither set nor supersede."""
        own, taken = _given(self), _given(defaults)
        named = self.voice_name and not is_stock_voice(self.voice_name)
        if named or self.ref_audio or self.speaker_embedding:
            superseded = ["voice", "ref_audio", "speaker_embedding", *["ref_text"] * bool(defaults.ref_audio)]
            taken = {name: value for name, value in taken.items() if name not in superseded}
        if self.max_frames or self.max_new_tokens:
            taken |= {"max_frames": None, "max_new_tokens": None}
        return SpeechFields.model_construct(**taken | own)


def _given(fields: SpeechFields) -> dict[str, Any]:
    return without_nulls({name: getattr(fields, name) for name in SpeechFields.model_fields})


def _from_references(references: object) -> list[Synonym]:
    if references == []:
        return []
    if isinstance(references, list) and len(references) == 1 and isinstance(entry := references[0], dict):
        clips = [entry[key] for key in ("audio_path", "ref_audio", "audio") if entry.get(key)]
        clips += [f"data:;base64,{entry['data']}"] if entry.get("data") else []
        if len(clips) == 1 and not entry.get("vq_codes"):
            return [("references", "ref_audio", clips[0]), ("references", "ref_text", entry.get("text"))]
    raise ApiError(400, "references must hold one object, with audio_path and text", param="references")
