"""`POST /v1/audio/transcriptions` and `/v1/audio/translations`."""

import math
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError
from starlette.datastructures import UploadFile
from starlette.types import Receive, Scope, Send

from omnihal.models.protocols import as_transcriber
from omnihal.runtime.worker.caller import LoopCaller
from omnihal.runtime.worker.pools import Pool, offload
from omnihal.server.bodies import body_limit
from omnihal.server.budget import MIB
from omnihal.server.errors import ApiError, as_api_error
from omnihal.server.forms import read_form
from omnihal.server.job import Job
from omnihal.server.responses import EVENT_STREAM, StreamedReply, Write, compact_json, error_event, event
from omnihal.server.server import Served, Server
from omnihal.server.service import Service
from omnihal.server.transcription.fields import OPENAI_MODELS, TEXTS, TranscriptionBody
from omnihal.transcription.results import Transcript
from omnihal.transcription.transcriber import Transcribing
from omnihal.transcription.transcript import as_srt, as_text, as_vtt

Json = dict[str, Any]
Start = Callable[[Job], Awaitable[Transcribing]]

MAX_UPLOAD_BYTES = 256 * MIB
MAX_SECONDS = 4 * 3600
_HELD_PER_SECOND = 16_000
"""What a decoded second counts for in the server's budget: a quarter of its bytes, since they lie on disk."""
_PLAIN = {"text": (as_text, "text/plain"), "srt": (as_srt, "text/plain"), "vtt": (as_vtt, "text/vtt")}

_SCHEMA = TranscriptionBody.model_json_schema()
_SCHEMA["properties"]["file"], _SCHEMA["required"] = {"type": "string", "format": "binary"}, ["file"]
_DESCRIBED = {"requestBody": {"content": {"multipart/form-data": {"schema": _SCHEMA}}}}

router = APIRouter()


@router.post("/v1/audio/transcriptions", openapi_extra=_DESCRIBED)
@body_limit(MAX_UPLOAD_BYTES)
async def transcriptions(request: Request, server: Served) -> Response:
    return await _respond(request, server, translate=False)


@router.post("/v1/audio/translations", openapi_extra=_DESCRIBED)
@body_limit(MAX_UPLOAD_BYTES)
async def translations(request: Request, server: Served) -> Response:
    return await _respond(request, server, translate=True)


async def _respond(request: Request, server: Server, translate: bool) -> Response:
    async with AsyncExitStack() as uploads:
        data = read_form(await uploads.enter_async_context(request.form()), TEXTS)
        server.find("transcription")  # A server that cannot transcribe says so before it faults the body.
        if not isinstance(upload := data.pop("file", None), UploadFile):
            raise ApiError(400, "upload one recording as file, in a multipart form", param="file")
        try:
            body = TranscriptionBody.model_validate(data)
        except ValidationError as error:
            raise as_api_error(error) from None
        service = server.find("transcription", body.model, OPENAI_MODELS)
        transcriber = service.transcriber

        async def start(job: Job) -> Transcribing:
            call = await transcriber.stream(upload.file, body.options(translate), LoopCaller(), MAX_SECONDS)
            job.share.add(math.ceil(call.duration * _HELD_PER_SECOND))
            return call

        if body.stream:
            return _Stream(service, start, uploads.pop_all())

        async def work(job: Job) -> Response:
            with await start(job) as chunks:
                async for chunk in chunks:
                    job.output()
                    transcript = chunk.transcript
            assert transcript is not None
            pool: Pool | None = "outputs" if len(transcript.segments) > 100 else None
            return await offload(pool, _whole, service, transcript, body.response_format, translate)

        return await service.run(work, request.receive)


class _Stream(StreamedReply):
    """It runs after the route has returned, and so closes the uploads itself."""

    def __init__(self, service: Service, start: Start, uploads: AsyncExitStack) -> None:
        super().__init__(service, self._transcribe, EVENT_STREAM, on_error=error_event, keep_alive=True)
        self._start, self._uploads = start, uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._uploads:
            await super().__call__(scope, receive, send)

    async def _transcribe(self, job: Job, write: Write) -> None:
        with await self._start(job) as chunks:
            await write(b"")  # The request is valid, so the response begins.
            async for chunk in chunks:
                job.output()
                if chunk.text:
                    await write(event({"type": "transcript.text.delta", "delta": chunk.text}))
                if chunk.transcript:
                    await write(event({"type": "transcript.text.done", **_heard(chunk.transcript)}))


def _whole(service: Service, transcript: Transcript, format: str, translate: bool) -> Response:
    if format in _PLAIN:
        written, media_type = _PLAIN[format]
        return Response(written(transcript), media_type=media_type)
    reply = _heard(transcript) | {"usage": {"type": "duration", "seconds": math.ceil(transcript.duration)}}
    if format == "verbose_json":
        names = as_transcriber(service.plan.processor).languages
        reply |= {
            "task": "translate" if translate else "transcribe",
            "language": "english" if translate else names.get(transcript.language or "", ""),
            "duration": transcript.duration,
            "segments": [
                {"id": id, "seek": round(100 * segment.start), **vars(segment)}
                for id, segment in enumerate(transcript.segments)
            ],
        }
    return Response(compact_json(reply), media_type="application/json")


def _heard(transcript: Transcript) -> Json:
    return {
        "text": transcript.text,
        "languages": [{"code": transcript.language}] if transcript.language else [],
    }
