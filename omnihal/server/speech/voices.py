"""The lists of voices and models, and the routes that save and remove a voice."""

import asyncio
import threading
from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, UploadFile

from omnihal.audio.reference import Reference
from omnihal.models.protocols.speech import TASKS
from omnihal.runtime.worker.caller import LoopCaller
from omnihal.runtime.worker.pools import offload
from omnihal.server.access import is_trusted
from omnihal.server.bodies import body_limit
from omnihal.server.budget import MIB
from omnihal.server.errors import FINAL, ApiError, blaming
from omnihal.server.job import Job
from omnihal.server.media import load_media
from omnihal.server.server import Served, Server
from omnihal.server.service import Service
from omnihal.server.speech.names import OPENAI_MODELS, is_stock_voice
from omnihal.server.speech.translation import MAX_CLIP_BYTES
from omnihal.speech.references import hear_clip
from omnihal.speech.voices import UnknownVoice, Voice, VoiceExists

MAX_VOICES = 1000

router = APIRouter()
_saving = threading.Lock()  # From counting the voices to adding one.
_Text = Annotated[str | None, Form()]


@router.get("/v1/audio/models")
async def models(request: Request, server: Served) -> dict[str, Any]:
    names = [service.name_for(request) for service in server.services if "speech" in service.kinds]
    return {"models": [{"id": name, "name": name} for name in names]}


@router.get("/v1/audio/voices")
async def voices(request: Request, server: Served, model: str | None = None) -> dict[str, Any]:
    """Saved voices are listed only to a trusted caller."""
    speaker = server.find("speech", model, OPENAI_MODELS).speaker
    cloning = speaker.task == "base"
    saved = await asyncio.to_thread(server.voices.list) if cloning and is_trusted(request) else []
    names = [v.name for v in saved if not is_stock_voice(v.name)] if cloning else list(speaker.voices)
    taken = {name.lower() for name in names}
    names += [alias for alias in server.options.voice_aliases if alias not in taken]
    entries = (
        names if server.options.voice_list == "names" else [{"id": name, "name": name} for name in names]
    )
    return {"voices": entries, "uploaded_voices": [_record(voice) for voice in saved]}


@router.post("/v1/audio/voices")
@body_limit(MAX_CLIP_BYTES + MIB)
async def create_voice(
    request: Request,
    server: Served,
    name: Annotated[str, Form()],
    audio_sample: UploadFile | None = None,
    ref_text: _Text = None,
    consent: _Text = None,
    speaker_description: _Text = None,
    replace: Annotated[bool, Form()] = False,
    type: Annotated[str, Form()] = "audio_sample",
    speaker_embedding: _Text = None,
) -> dict[str, Any]:
    service = _cloner(server, 400)
    if type != "audio_sample" or speaker_embedding or audio_sample is None:
        param = (
            "type" if type != "audio_sample" else "speaker_embedding" if speaker_embedding else "audio_sample"
        )
        raise ApiError(400, "a voice is saved from a clip alone; upload it as audio_sample", param=param)
    if name.strip() in (".", ".."):
        raise ApiError(400, "no URL could name this voice to delete it; choose another name", param="name")
    _check_reachable(name.strip(), server)

    async def work(job: Job) -> Voice:
        upload = await audio_sample.read(MAX_CLIP_BYTES + 1)
        clip = await load_media(
            upload, server.options, job.share, param="audio_sample", max_bytes=MAX_CLIP_BYTES
        )
        words = ref_text
        if (listener := service.listener) and not (words and words.strip()):
            with blaming({"ref_audio": "audio_sample"}):
                words = await hear_clip(listener.transcriber, Reference.of(clip), LoopCaller()) or None
        return await offload("inputs", save, clip, words)

    def save(clip: bytes, ref_text: str | None) -> Voice:
        store = server.voices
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

    record = _record(await service.run(work, request.receive))
    return record | {"success": True, "voice": record}


@router.delete("/v1/audio/voices/{name:path}")
async def delete_voice(name: str, server: Served) -> dict[str, Any]:
    _cloner(server, 404)
    try:
        await asyncio.to_thread(server.voices.remove, name)
    except UnknownVoice as error:
        raise ApiError(404, str(error), param="name", code="voice_not_found") from None
    return {"id": name, "object": "audio.voice.deleted", "deleted": True, "success": True}


def _cloner(server: Server, status: int) -> Service:
    for service in server.services:
        if "speech" in service.kinds and service.speaker.task == "base":
            return service
    task = server.find("speech").speaker.task
    raise ApiError(status, f"a {TASKS[task]} checkpoint has no saved voices; serve a Base one")


def _check_reachable(name: str, server: Server) -> None:
    """A request for this name must speak in the voice that is saved under it."""
    alias = server.options.voice_aliases.get(name.lower())
    if alias and alias.lower() != name.lower():
        raise ApiError(400, "a --voice-alias of the server has this name; choose another", param="name")
    if not alias and is_stock_voice(name):
        message = (
            f"clients send {name!r} for any voice, so only --voice-alias assigns it; choose another name"
        )
        raise ApiError(400, message, param="name")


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
