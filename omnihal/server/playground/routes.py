"""The playground's files, and what it shows of the engine. It does the rest through the public routes."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, replace
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Response

from omnihal.runtime.errors import EngineError
from omnihal.runtime.messages import KernelUse
from omnihal.server.bodies import MAX_JSON_BYTES
from omnihal.server.budget import MIB
from omnihal.server.errors import ApiError
from omnihal.server.server import Served, Server
from omnihal.server.service import Service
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
async def info(server: Served) -> dict[str, Any]:
    """For the page alone, so its shape may change. It takes no place in the queue."""
    server.check_ready()
    try:
        return await asyncio.to_thread(_describe, server)
    except EngineError as error:
        raise ApiError(503, str(error), code="worker_ended") from error


def _describe(server: Server) -> dict[str, Any]:
    models = server.supervisor.models
    platform = models[0].ready.platform
    return {
        "models": list(map(_model, server.services)),
        "conversation": server.converses,
        "device": platform.name,
        "hardware": platform.hardware,
        "simulated": platform.simulated,
        "dtype": ", ".join(dict.fromkeys(model.dtype for model in models)),
        "kernels": _merged(use for model in models for use in model.kernels()),
        "fallbacks": [fallback for model in models for fallback in model.stats().fallbacks],
    }


def _merged(uses: Iterable[KernelUse]) -> list[dict[str, Any]]:
    """One row for a choice that several models have made."""
    shapes: Counter[KernelUse] = Counter()
    for use in uses:
        shapes[replace(use, shapes=0)] += use.shapes
    return [asdict(use) | {"shapes": shapes[use]} for use in sorted(shapes, key=lambda use: use.op)]


def _model(service: Service) -> dict[str, Any]:
    return {
        "id": service.model_name,
        "kind": service.kind,
        "speech": _speech_abilities(service) if "speech" in service.kinds else None,
        "image": _image_abilities(service) if "image" in service.kinds else None,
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
        "hears_clips": service.listener is not None,
        "max_clip_bytes": MAX_BODY_BYTES * 3 // 4 - MIB,  # In base64, beside the text.
    }
