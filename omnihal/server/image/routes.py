"""`POST /v1/images/generations` and `/v1/images/edits`. Both read the same body, as JSON or as a form."""

import itertools
import json
import re
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError
from starlette.datastructures import UploadFile

from omnihal.image.results import Picture, PictureChunk
from omnihal.models.sensenova import MOST_IMAGES
from omnihal.server.bodies import body_limit, is_json
from omnihal.server.budget import MIB
from omnihal.server.errors import ApiError, as_api_error
from omnihal.server.image.drawing import Drawing, Tokens
from omnihal.server.image.fields import ImageFields
from omnihal.server.image.forms import read_form
from omnihal.server.job import Run
from omnihal.server.photos import MAX_TOTAL_BYTES, Sources
from omnihal.server.responses import EVENT_STREAM, JobResponse, event, json_response
from omnihal.server.service import Served, Service

Json = dict[str, Any]

_OPENAI_MODEL = re.compile(r"(dall-e|gpt-image|chatgpt-image)-[\w.-]+")
_PHOTO_FIELDS = ("image", "images", "url")

router = APIRouter()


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
async def generations(request: Request, service: Served) -> Response:
    return await _respond(request, service, "image_generation")


@router.post("/v1/images/edits", openapi_extra=_DESCRIBED)
@body_limit(MAX_TOTAL_BYTES + MIB)
async def edits(request: Request, service: Served) -> Response:
    return await _respond(request, service, "image_edit")


async def _respond(request: Request, service: Service, kind: str) -> Response:
    # A form stays open until its uploads have been read, which is before a job's first item.
    async with request.form() as form:
        if is_json(request.headers):
            data = await _json(request)
        else:
            data = read_form(form, texts=("prompt", "model", "image", "url")) or None
        service.check_kind("image")
        body = _checked(data)
        if not _OPENAI_MODEL.fullmatch(body.model or ""):
            service.check_model(body.model)
        drawing = Drawing(service, body, body.prompt, _sources(data, edit=kind == "image_edit"))
        if body.stream:
            return await _streamed(request, service, body, drawing, kind)
        return await _whole(request, service, body, drawing)


async def _json(request: Request) -> Any:
    try:
        return await request.json()
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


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


def _sources(data: Json, edit: bool) -> Sources:
    sources: dict[str, str | UploadFile] = {}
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
            sources[param] = source
    if edit and not sources:
        raise ApiError(400, "an edit needs an image; upload it as image, or list it in images", param="image")
    return sources


async def _whole(request: Request, service: Service, body: ImageBody, drawing: Drawing) -> Response:
    def entry(index: int, picture: Picture) -> tuple[int, str, bytes]:
        as_asked = drawing.url if body.response_format == "url" else drawing.encoded
        members = {body.response_format: as_asked(picture.image), **_origin(picture)}
        return index, "{}x{}".format(*picture.image.size), json.dumps(members).encode()

    def work(index: int, run: Run) -> Iterator[tuple[int, str, bytes]]:
        return (entry(index, each.picture) for each in drawing.chunks(index, run) if each.picture)

    results = await service.start(*(partial(work, index) for index in range(body.n))).collect(request)
    _, sizes, entries = zip(*sorted(results), strict=True)
    usage = _usage(list(drawing.tokens.values()))
    head = {"created": int(time.time()), "size": sizes[0], **_about(service, body), "usage": usage}
    return json_response(head, "data", entries)


async def _streamed(
    request: Request, service: Service, body: ImageBody, drawing: Drawing, kind: str
) -> Response:
    about = {"created_at": int(time.time()), "quality": "auto", **_about(service, body)}

    def events(index: int, chunks: Iterator[PictureChunk]) -> Iterator[bytes]:
        def named(name: str, members: Json) -> bytes:
            return event({"type": f"{kind}.{name}", "index": index} | members, f"{kind}.{name}")

        yield b""  # The request is valid, so the response begins, however long its wait in the queue.
        previews = itertools.count()
        for chunk in chunks:
            if body.progress:
                yield named("progress", {n: getattr(chunk, n) for n in ("stage", "step", "steps", "thought")})
            if image := chunk.picture.image if chunk.picture else chunk.preview:
                shown = about | {"size": "{}x{}".format(*image.size), "b64_json": drawing.encoded(image)}
                if chunk.picture:
                    usage = _usage([drawing.tokens[index]])
                    yield named("completed", shown | _origin(chunk.picture) | {"usage": usage})
                else:
                    yield named("partial_image", shown | {"partial_image_index": next(previews)})

    def work(index: int, run: Run) -> Iterator[bytes]:
        return events(index, drawing.chunks(index, run))

    def failure(error: ApiError) -> bytes:
        return event({"type": "error", "error": error.body()}, "error")

    job = service.start(*(partial(work, index) for index in range(body.n)))
    await job.started(request)
    return JobResponse(job, EVENT_STREAM, on_error=failure, keep_alive=True)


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
