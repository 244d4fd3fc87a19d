"""`POST /v1/images/generations` and `/v1/images/edits`. Both read the same body, as JSON or as a form."""

import itertools
import json
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from PIL import Image
from pydantic import ValidationError
from starlette.datastructures import UploadFile

from omnihal.image.results import Picture
from omnihal.models.photos import MOST_IMAGES
from omnihal.runtime.worker.pools import offload
from omnihal.server.bodies import body_limit, is_json
from omnihal.server.budget import MIB
from omnihal.server.errors import ApiError, as_api_error
from omnihal.server.forms import read_form
from omnihal.server.image.drawing import Drawing, Tokens, check_drawings
from omnihal.server.image.fields import ImageFields
from omnihal.server.job import Job, together
from omnihal.server.json_input import JsonRoute
from omnihal.server.photos import MAX_PHOTO_BYTES, MAX_TOTAL_BYTES, Sources
from omnihal.server.responses import EVENT_STREAM, StreamedReply, Write, error_event, event, json_response
from omnihal.server.server import Served, Server
from omnihal.server.service import Service

Json = dict[str, Any]
Check = Callable[[Job], Awaitable[list[Drawing]]]

_OPENAI_MODEL = re.compile(r"(dall-e|gpt-image|chatgpt-image)-[\w.-]+")
_PHOTO_FIELDS = ("image", "images", "url")
_PROGRESS = ("stage", "step", "steps", "thought")

router = APIRouter(route_class=JsonRoute)


class ImageBody(ImageFields):
    """An edit adds `image`, `images` or `url`: uploads, URLs, or objects with `image_url`."""

    prompt: str
    model: str | None = None
    response_format: Literal["b64_json", "url"] = "b64_json"
    stream: bool = False
    progress: bool = False


_BODY = {"schema": ImageBody.model_json_schema()}
_DESCRIBED = {"requestBody": {"content": {"application/json": _BODY, "multipart/form-data": _BODY}}}


@router.post("/v1/images/generations", openapi_extra=_DESCRIBED)
async def generations(request: Request, server: Served) -> Response:
    return await _respond(request, server, "image_generation")


@router.post("/v1/images/edits", openapi_extra=_DESCRIBED)
@body_limit(MAX_TOTAL_BYTES + MIB)
async def edits(request: Request, server: Served) -> Response:
    return await _respond(request, server, "image_edit")


async def _respond(request: Request, server: Server, kind: str) -> Response:
    async with request.form() as form:
        if is_json(request.headers):
            data = await request.json()
        else:
            data = read_form(form, texts=("prompt", "model", "image", "url")) or None
        server.find("image")  # A server that cannot draw says so before it finds fault with the body.
        body = _checked(data)
        service = server.find("image", body.model, _OPENAI_MODEL)
        painter, sources = service.painter, await _sources(data, edit=kind == "image_edit")

    async def check(job: Job) -> list[Drawing]:
        return await check_drawings(job, painter, service.options, body, body.prompt, sources)

    return (
        _streamed(service, body, check, kind) if body.stream else await _whole(request, service, body, check)
    )


def _checked(data: object) -> ImageBody:
    try:
        body = ImageBody.model_validate(data)
    except ValidationError as error:
        raise as_api_error(error) from None
    for name, value in (("partial_images", body.previews), ("progress", body.progress)):
        if value and not body.stream:
            raise ApiError(400, f"{name} needs stream to be true", param=name)
    if body.stream and body.response_format == "url":
        raise ApiError(400, "a stream's events hold b64_json; leave it out", param="response_format")
    return body


async def _sources(data: Json, edit: bool) -> Sources:
    sources: dict[str, str | bytes] = {}
    for field in _PHOTO_FIELDS:
        given = data.get(field) or []
        entries = given if isinstance(given, list) else [given]
        if entries and not edit:
            raise ApiError(400, f"{field} is for /v1/images/edits; send the request there", param=field)
        if len(sources) + len(entries) > MOST_IMAGES:
            raise ApiError(400, f"an edit takes at most {MOST_IMAGES} images", param=field)
        for index, entry in enumerate(entries):
            param = f"{field}[{index}]" if entries is given else field
            source = entry.get("image_url") if isinstance(entry, dict) else entry
            source = source.get("url") if isinstance(source, dict) else source
            if not isinstance(source, str | UploadFile):
                message = (
                    f"{param} must be an upload, a URL, or an object with image_url; there is no file_id"
                )
                raise ApiError(400, message, param=param)
            sources[param] = source if isinstance(source, str) else await source.read(MAX_PHOTO_BYTES + 1)
    if edit and not sources:
        raise ApiError(400, "an edit needs an image; upload it as image, or list it in images", param="image")
    return sources


async def _whole(request: Request, service: Service, body: ImageBody, check: Check) -> Response:
    def entry(drawing: Drawing, picture: Picture) -> bytes:
        as_asked = drawing.url if body.response_format == "url" else drawing.encoded
        return json.dumps({body.response_format: as_asked(picture.image), **_origin(picture)}).encode()

    async def draw(job: Job, drawing: Drawing) -> tuple[str, bytes]:
        with drawing.chunks as chunks:
            async for chunk in chunks:
                drawing.note(chunk, job)
        assert chunk.picture is not None
        return "{}x{}".format(*chunk.picture.image.size), await offload(
            "outputs", entry, drawing, chunk.picture
        )

    async def work(job: Job) -> Response:
        drawings = await check(job)
        sizes, entries = zip(*await together(draw(job, each) for each in drawings), strict=True)
        usage = _usage([each.tokens for each in drawings])
        head = {"created": int(time.time()), "size": sizes[0], **_about(service, body), "usage": usage}
        return json_response(head, "data", entries)

    return await service.run(work, request.receive, body.n)


def _streamed(service: Service, body: ImageBody, check: Check, kind: str) -> Response:
    about = {"created_at": int(time.time()), "quality": "auto", **_about(service, body)}

    async def draw(job: Job, write: Write, index: int, drawing: Drawing) -> None:
        previews = itertools.count()

        def named(name: str, members: Json) -> bytes:
            return event({"type": f"{kind}.{name}", "index": index} | members, f"{kind}.{name}")

        def showing(image: Image.Image, picture: Picture | None) -> bytes:
            shown = about | {"size": "{}x{}".format(*image.size), "b64_json": drawing.encoded(image)}
            if picture:
                return named("completed", shown | _origin(picture) | {"usage": _usage([drawing.tokens])})
            return named("partial_image", shown | {"partial_image_index": next(previews)})

        with drawing.chunks as chunks:
            async for chunk in chunks:
                drawing.note(chunk, job)
                if body.progress:
                    await write(named("progress", {name: getattr(chunk, name) for name in _PROGRESS}))
                if image := chunk.picture.image if chunk.picture else chunk.preview:
                    await write(await offload("outputs", showing, image, chunk.picture))

    async def work(job: Job, write: Write) -> None:
        drawings = await check(job)
        await write(b"")  # The request is valid, so the response begins, however long its wait in the queue.
        await together(draw(job, write, index, each) for index, each in enumerate(drawings))

    return StreamedReply(service, work, EVENT_STREAM, places=body.n, on_error=error_event, keep_alive=True)


def _about(service: Service, body: ImageBody) -> Json:
    return {"model": service.model_name, "output_format": body.output_format, "background": "opaque"}


def _origin(picture: Picture) -> Json:
    return {"seed": picture.seed, "thought": picture.thought}


def _usage(each: Sequence[Tokens]) -> Json:
    """The pictures of a request have one prompt, which counts once."""
    prompt, photos = each[0].prompt, each[0].photos
    thought, drawn = sum(x.thought for x in each), sum(x.picture for x in each)
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"text_tokens": prompt - photos, "image_tokens": photos},
        "output_tokens": thought + drawn,
        "output_tokens_details": {"text_tokens": thought, "image_tokens": drawn},
        "total_tokens": prompt + thought + drawn,
    }
