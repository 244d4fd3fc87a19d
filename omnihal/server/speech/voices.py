"""The lists of voices and models, and the routes that save and remove a voice."""

import asyncio
import threading
from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, UploadFile

from omnihal.models.qwen3_tts.blueprint import TASKS
from omnihal.server.bodies import body_limit
from omnihal.server.budget import MIB
from omnihal.server.errors import FINAL, ApiError, blaming
from omnihal.server.gate import has_key
from omnihal.server.job import Run
from omnihal.server.media import load_media
from omnihal.server.service import Served, Service
from omnihal.server.speech.names import OPENAI_VOICES
from omnihal.server.speech.translation import MAX_CLIP_BYTES
from omnihal.speech.voices import UnknownVoice, Voice, VoiceExists

MAX_VOICES = 1000

router = APIRouter()
_saving = threading.Lock()  # From counting the voices to adding one.
_Text = Annotated[str | None, Form()]


@router.get("/v1/audio/models")
async def models(service: Served) -> dict[str, Any]:
    cards = [{"id": service.model_name, "name": service.model_name}] if service.kind == "speech" else []
    return {"models": cards}


@router.get("/v1/audio/voices")
async def voices(request: Request, service: Served) -> dict[str, Any]:
    """Saved voices are listed only to a caller with the server's key, if it has one."""
    speaker = service.speaker
    cloning = speaker.task == "base"
    saved = await asyncio.to_thread(service.voices.list) if cloning and has_key(request) else []
    names = [voice.name for voice in saved] if cloning else list(speaker.voices)
    taken = {name.lower() for name in names}
    names += [alias for alias in service.options.voice_aliases if alias not in taken]
    if cloning and not has_key(request):
        names += [name for name in OPENAI_VOICES if name not in names]
    entries = (
        names if service.options.voice_list == "names" else [{"id": name, "name": name} for name in names]
    )
    return {"voices": entries, "uploaded_voices": [_record(voice) for voice in saved]}


@router.post("/v1/audio/voices")
@body_limit(MAX_CLIP_BYTES + MIB)
async def create_voice(
    request: Request,
    service: Served,
    name: Annotated[str, Form()],
    audio_sample: UploadFile | None = None,
    ref_text: _Text = None,
    consent: _Text = None,
    speaker_description: _Text = None,
    replace: Annotated[bool, Form()] = False,
    type: Annotated[str, Form()] = "audio_sample",
    speaker_embedding: _Text = None,
) -> dict[str, Any]:
    _check_cloning(service, 400)
    if type != "audio_sample" or speaker_embedding or audio_sample is None:
        param = (
            "type" if type != "audio_sample" else "speaker_embedding" if speaker_embedding else "audio_sample"
        )
        raise ApiError(400, "a voice is saved from a clip alone; upload it as audio_sample", param=param)
    if name.strip() in (".", ".."):
        raise ApiError(400, "no URL could name this voice to delete it; choose another name", param="name")
    if name.strip().lower() in service.options.voice_aliases:
        raise ApiError(400, "a --voice-alias of the server has this name; choose another", param="name")

    def save(run: Run) -> Voice:
        clip = load_media(audio_sample, service.options, run, param="audio_sample", max_bytes=MAX_CLIP_BYTES)
        store = service.voices
        with _saving, blaming({"ref_audio": "audio_sample", "description": "speaker_description"}):
            if name not in store and len(store.list()) >= MAX_VOICES:
                message = f"the server has {MAX_VOICES} saved voices, which is the most; delete one"
                raise ApiError(400, message, code="too_many_voices")
            try:
                return store.add(
                    name, clip, ref_text, description=speaker_description, consent=consent, replace=replace
                )
            except VoiceExists:
                message = f"the voice {name!r} exists already; delete it, or send replace=true"
                raise ApiError(409, message, param="name", code="voice_exists", headers=FINAL) from None

    record = _record(await service.call(request, save))
    return record | {"success": True, "voice": record}


@router.delete("/v1/audio/voices/{name:path}")
async def delete_voice(name: str, service: Served) -> dict[str, Any]:
    _check_cloning(service, 404)
    try:
        await asyncio.to_thread(service.voices.remove, name)
    except UnknownVoice as error:
        raise ApiError(404, str(error), param="name", code="voice_not_found") from None
    return {"id": name, "object": "audio.voice.deleted", "deleted": True, "success": True}


def _check_cloning(service: Service, status: int) -> None:
    if (task := service.speaker.task) != "base":
        raise ApiError(status, f"a {TASKS[task]} checkpoint has no saved voices; serve a Base one")


def _record(voice: Voice) -> dict[str, Any]:
    return {
        "id": voice.name,
        "object": "audio.voice",
        "type": "audio_sample",
        "name": voice.name,
        "created_at": voice.created_at,
        "consent": voice.consent,
        "file_size": voice.size,
        "mime_type": voice.media_type,
        "ref_text": voice.ref_text,
        "speaker_description": voice.description,
    }
