"""OpenAI's names for models and voices, and what they stand for here."""

import re
import reprlib

from omnihal.server.errors import ApiError
from omnihal.server.service import Service
from omnihal.speech.speaker import Speaker

# The order decides which built-in voice each one gets, so it never changes.
OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
_NO_VOICE = "default"  # SGLang-Omni's clients send it.
OPENAI_MODELS = re.compile(r"(tts-1|gpt-4o-mini-tts|gpt-(4o-(mini-)?)?realtime|gpt-audio)(-[\w.-]+)?")


def is_openai_model(name: str | None) -> bool:
    return bool(name and OPENAI_MODELS.fullmatch(name))


def check_model(service: Service, name: str | None) -> None:
    """For a part of a request or of a session, whose model has been found already."""
    if name and name not in service.names and not is_openai_model(name):
        message = f"unknown model {reprlib.repr(name)} here; this request is for {service.model_name}"
        raise ApiError(404, message, param="model", code="model_not_found")


def is_stock_voice(name: str) -> bool:
    """Whether it is one of the names that clients send only because they must name some voice."""
    return name.lower() in (*OPENAI_VOICES, _NO_VOICE)


def voice_for(name: str, service: Service, speaker: Speaker) -> str | None:
    """A name that is no alias comes back as it is, for the speaker to look up.

    A stock name reaches a saved voice only through --voice-alias. Otherwise whoever can upload a voice would
    choose how every client that must send such a name sounds.
    """
    key = name.lower()
    if key in service.options.voice_aliases:
        return service.options.voice_aliases[key]
    built_in = speaker.voices if speaker.task == "custom_voice" else ()
    if not is_stock_voice(name) or key in built_in:
        return name
    if key == _NO_VOICE and speaker.task != "base":
        return None
    if not built_in:
        way_out = _WAYS_OUT[speaker.task].format(key)
        raise ApiError(400, f"voice {name!r} stands for no voice of this model: {way_out}", param="voice")
    return built_in[OPENAI_VOICES.index(key) % len(built_in)]


_WAYS_OUT = {
    "base": "send ref_audio, name a voice that was saved with POST /v1/audio/voices, "
    "or start the server with --voice-alias {}=SAVED_VOICE",
    "voice_design": "describe one in instructions, or start the server with --voice-alias {}=DESCRIPTION",
}
