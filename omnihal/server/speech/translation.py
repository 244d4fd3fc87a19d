"""From a request's fields to the speaker's options."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from omnihal.audio.encoding import FORMATS, Format
from omnihal.models.protocols import as_speaker
from omnihal.models.protocols.speech import TASKS, SpeechOptions
from omnihal.models.sampling import GREEDY_BELOW
from omnihal.runtime.messages import Sampling
from omnihal.server.budget import MIB
from omnihal.server.errors import ApiError
from omnihal.server.job import Job
from omnihal.server.media import load_media
from omnihal.server.service import Service
from omnihal.server.speech.fields import SpeechFields
from omnihal.server.speech.names import check_model, is_openai_model, is_stock_voice, voice_for
from omnihal.speech.speaker import Speaker

MAX_CLIP_BYTES = 32 * MIB

ClipLoader = Callable[[str], Awaitable[bytes]]


@dataclass(frozen=True)
class Call:
    """All of a request but its text."""

    speaker: Speaker
    options: SpeechOptions = field(repr=False)
    format: Format
    sample_rate: int
    first_frames: int
    """A stream sends nothing until it has this many frames."""


def format_of(fields: SpeechFields) -> Format:
    return FORMATS[fields.response_format or ("mp3" if is_openai_model(fields.model) else "wav")]


def clip_loader(service: Service, job: Job) -> ClipLoader:
    return partial(
        load_media, options=service.options, share=job.share, param="ref_audio", max_bytes=MAX_CLIP_BYTES
    )


async def translate(fields: SpeechFields, service: Service, speaker: Speaker, load: ClipLoader) -> Call:
    """Checks the fields that only HTTP has. The speaker checks the options later.

    Take `speaker` before the job starts: a server that is stopping hands out none, yet lets jobs finish.
    """
    check_model(service, fields.model)
    task = TASKS[speaker.task]
    if fields.task_type and fields.task_type.lower() not in (speaker.task, task.lower()):
        message = f"this is a {task} checkpoint, so task_type must be {task} or left out"
        raise ApiError(400, message, param="task_type")
    # Qwen's max_new_tokens counts a last token that is not voiced.
    bounds = [fields.max_frames, fields.max_new_tokens and fields.max_new_tokens - 1]
    options: SpeechOptions = {
        "language": _stated(fields.language),
        "non_streaming_mode": fields.non_streaming_mode,
        "speed": fields.speed,
        "min_frames": fields.min_frames,
        "max_frames": min(filter(None, bounds), default=None),
    }
    options |= _sampling(fields, service)
    options |= await _voice(fields, service, speaker, load)
    sample_rate = fields.sample_rate or speaker.sample_rate
    return Call(speaker, options, format_of(fields), sample_rate, fields.initial_codec_chunk_frames or 0)


async def _voice(fields: SpeechFields, service: Service, speaker: Speaker, load: ClipLoader) -> SpeechOptions:
    name, instructions, clip = fields.voice_name, _stated(fields.instructions), _stated(fields.ref_audio)
    if clip and speaker.task != "base":  # Before it is fetched.
        message = f"a {TASKS[speaker.task]} checkpoint cannot clone a voice from ref_audio; serve a Base one"
        raise ApiError(400, message, param="ref_audio")
    designed = speaker.task == "voice_design"
    if name:
        alias = service.options.voice_aliases.get(name.lower())
        if (alias or is_stock_voice(name)) and (
            clip or fields.speaker_embedding or (designed and instructions)
        ):
            name = None
        elif alias and designed:
            name, instructions = None, alias
        else:
            name = voice_for(name, service, speaker)
    return {
        "voice": name,
        "instructions": instructions,
        "ref_audio": clip and await load(clip),
        "ref_text": _stated(fields.ref_text),
        "transcriber": service.listener,
        "x_vector_only_mode": fields.x_vector_only_mode,
        "speaker_embedding": fields.speaker_embedding or None,
    }


def _sampling(fields: SpeechFields, service: Service) -> SpeechOptions:
    options: SpeechOptions = {
        "temperature": 0 if fields.do_sample is False else fields.temperature,
        "top_k": fields.top_k,
        "top_p": fields.top_p,
        "repetition_penalty": fields.repetition_penalty,
        "seed": None if fields.seed == -1 else fields.seed,  # llama.cpp's clients send -1 for a random one.
        "cache_salt": fields.salt(),
        "ignore_eos": fields.ignore_eos,
    }
    asked = {
        "subtalker_dosample": fields.subtalker_dosample,
        "subtalker_temperature": fields.subtalker_temperature,
        "subtalker_top_k": fields.subtalker_top_k and max(fields.subtalker_top_k, 0),
        "subtalker_top_p": fields.subtalker_top_p,
    }
    samplers = as_speaker(service.plan.processor).sampling.samplers
    talker, predictor = samplers[0], samplers[-1]
    if fields.do_sample and fields.temperature is None and not talker.temperature:
        message = "this checkpoint is greedy by default, so do_sample needs a temperature"
        raise ApiError(400, message, param="do_sample")
    given: dict[str, Any] = {name: options.get(name) for name in ("temperature", "top_k", "top_p")}
    _check_predictor(asked, replace(predictor, **{name: x for name, x in given.items() if x is not None}))
    return options


def _check_predictor(asked: dict[str, float | None], used: Sampling) -> None:
    """The code predictor has no settings of its own, so a request may only state those that it gets."""
    samples = used.temperature >= GREEDY_BELOW
    if not samples and asked["subtalker_dosample"] is False:
        return
    for (name, value), gets in zip(
        asked.items(), (samples, used.temperature, max(used.top_k, 0), used.top_p), strict=True
    ):
        if value is not None and value != gets:
            message = (
                f"{name} must be {str(gets).lower()} in this request, or left out: "
                "temperature, top_k and top_p hold for the talker and the code predictor alike"
            )
            raise ApiError(400, message, param=name)


def _stated(text: str | None) -> str | None:
    """Forms and typed clients send a blank for a field that is not in use."""
    return text if text and not text.isspace() else None
