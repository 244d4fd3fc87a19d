"""OpenAI's names for models and voices, and what they stand for here."""

import hashlib
import re

from omnihal.server.errors import ApiError
from omnihal.server.service import Service
from omnihal.speech.speaker import Speaker

# The order decides which built-in voice each one gets, so it never changes.
OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
_NO_VOICE = "default"  # SGLang-Omni's clients send it.
_OPENAI_MODEL = re.compile(r"(tts-1|gpt-4o-mini-tts|gpt-(4o-(mini-)?)?realtime|gpt-audio)(-[\w.-]+)?")


def is_openai_model(name: str | None) -> bool:
    return bool(name and _OPENAI_MODEL.fullmatch(name))


def check_model(service: Service, name: str | None) -> None:
    service.check_kind("speech")
    if not is_openai_model(name):
        service.check_model(name)


def is_stock_voice(name: str) -> bool:
    """One that a client sends because it has to send some voice."""
    return name.lower() in (*OPENAI_VOICES, _NO_VOICE)


def voice_for(name: str, service: Service, speaker: Speaker) -> str | None:
    """A name that is no alias comes back as it is, for the speaker to look up. Reads the saved voices."""
    key = name.lower()
    if key in service.options.voice_aliases:
        return service.options.voice_aliases[key]
    if not is_stock_voice(name) or (
        name in service.voices if speaker.task == "base" else key in speaker.voices
    ):
        return name
    if key == _NO_VOICE:
        return None
    if not (voices := speaker.voices):
        message = f"voice {name!r} stands for one of the model's voices, and it has none: " + _WAYS_OUT[
            speaker.task
        ].format(key)
        raise ApiError(400, message, param="voice")
    if speaker.task == "base":
        # Saving or removing a voice then moves only the aliases that it gains or had.
        return max(voices, key=lambda voice: hashlib.sha256(f"{key} {voice}".encode()).digest())
    return voices[OPENAI_VOICES.index(key) % len(voices)]


_WAYS_OUT = {
    "base": "save one with POST /v1/audio/voices, or send ref_audio",
    "voice_design": "describe one in instructions, or start the server with --voice-alias {}=DESCRIPTION",
}
