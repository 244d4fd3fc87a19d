"""A session's settings, or those of one of its responses."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, cast

from omnihal.models.protocols.text import TextOptions
from omnihal.server.realtime.events import SAMPLE_RATE, Settings
from omnihal.server.speech.fields import SpeechFields

DEFAULT_INSTRUCTIONS = (
    "You are a voice assistant. Your words are spoken aloud, so answer briefly, in plain sentences."
)


@dataclass(frozen=True)
class Config:
    instructions: str = ""
    voice: SpeechFields = field(
        default_factory=lambda: SpeechFields(response_format="pcm", sample_rate=SAMPLE_RATE, speed=1)
    )
    max_output_tokens: int | None = None
    """Of a reply's text, or the frames of a text that is read aloud."""
    speaks: bool = True
    text: dict[str, Any] = field(default_factory=dict)
    """The writer's options that have been given."""
    tools_json: str = ""
    """For its size."""

    def changed_by(self, given: Settings) -> "Config":
        most, stated = given.max_output_tokens, given.model_fields_set
        tools = given.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"}, exclude_unset=True)
        return replace(
            self,
            instructions=self.instructions if given.instructions is None else given.instructions,
            voice=given.audio.output.over(self.voice.model_copy(update=given.caller())),
            max_output_tokens=None if most == "inf" else most or self.max_output_tokens,
            speaks="audio" in given.output_modalities if "output_modalities" in stated else self.speaks,
            tools_json=self.tools_json
            if given.tools is None
            else json.dumps(given.tools, ensure_ascii=False),
            text=self.text | tools | given.sampling.model_dump(exclude_unset=True),
        )

    def text_options(self) -> TextOptions:
        """A listener would hear nothing while the model thought."""
        own = {"think": False, "max_tokens": self.max_output_tokens, "cache_salt": self.voice.salt()}
        return cast(TextOptions, self.text | own)

    def resource(self) -> dict[str, Any]:
        """What a session and a response both show."""
        output = {
            "format": {"type": "audio/pcm", "rate": self.voice.sample_rate},
            "voice": self.voice.voice_name,
        }
        return {
            "output_modalities": ["audio" if self.speaks else "text"],
            "max_output_tokens": self.max_output_tokens or self.voice.max_frames or "inf",
            "audio": {"output": output | {"speed": self.voice.speed}},
        }
