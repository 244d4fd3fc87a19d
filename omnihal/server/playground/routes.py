"""The playground's files, and what it shows of the engine. It does the rest through the public routes."""

import asyncio
from dataclasses import asdict
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Response

from omnihal.platforms.ops.selection import dtype_name
from omnihal.runtime.errors import EngineError
from omnihal.server.bodies import MAX_JSON_BYTES
from omnihal.server.budget import MIB
from omnihal.server.errors import ApiError
from omnihal.server.service import Served, Service
from omnihal.server.speech.clips import MAX_BODY_BYTES

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_FILES = {
    file.name: (file.read_bytes(), media_type)
    for file in (files("omnihal.server.playground") / "static").iterdir()
    if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return await static("index.html")


@router.get("/static/{name}")
async def static(name: str) -> Response:
    if name not in _FILES:
        raise ApiError(404, "the playground has no such file")
    content, media_type = _FILES[name]
    return Response(content, media_type=media_type, headers=_HEADERS)


@router.get("/playground/info")
async def info(service: Served) -> dict[str, Any]:
    """For the page alone, so its shape may change. It takes no place in the queue."""
    service.check_ready()
    try:
        return await asyncio.to_thread(_describe, service)
    except EngineError as error:
        raise ApiError(503, str(error), code="worker_ended") from error


def _describe(service: Service) -> dict[str, Any]:
    client = service.supervisor.client
    assert client is not None
    platform = client.ready.platform
    return {
        "model": service.model_name,
        "device": platform.name,
        "hardware": platform.hardware,
        "simulated": platform.simulated,
        "dtype": dtype_name(client.ready.dtype),
        "kernels": [asdict(use) for use in client.kernels()],
        "fallbacks": client.inspect().fallbacks,
        "speech": _speech_abilities(service) if service.kind == "speech" else None,
        "image": _image_abilities(service) if service.kind == "image" else None,
    }


def _image_abilities(service: Service) -> dict[str, Any]:
    return {"defaults": service.options.image_defaults, "max_photo_bytes": MAX_JSON_BYTES * 3 // 4 - MIB}


def _speech_abilities(service: Service) -> dict[str, Any]:
    speaker = service.speaker
    return {
        "task": speaker.task,
        "voices": list(speaker.voices),
        "languages": list(speaker.languages),
        "sample_rate": speaker.sample_rate,
        "takes_instructions": speaker.takes_instructions,
        "max_clip_bytes": MAX_BODY_BYTES * 3 // 4 - MIB,  # In base64, beside the text.
    }
