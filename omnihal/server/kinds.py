"""The kinds of model that a server tells apart. Each has routes of its own."""

import re
from typing import Literal, NamedTuple

from omnihal.models.protocols import Draws, Speaks, Transcribes, Writes

Kind = Literal["speech", "text", "image", "transcription"]
OPENAI_CHAT_MODELS = re.compile(r"gpt-\d[\w.-]*")


class About(NamedTuple):
    ability: type
    noun: str
    routes: str


KINDS: dict[Kind, About] = {
    "image": About(Draws, "an image model", "/v1/images/generations or /v1/chat/completions"),
    "speech": About(Speaks, "a speech model", "/v1/audio/speech"),
    "text": About(Writes, "a text model", "/v1/chat/completions"),
    "transcription": About(Transcribes, "a transcription model", "/v1/audio/transcriptions"),
}
"""A model of several kinds is listed as the first."""
