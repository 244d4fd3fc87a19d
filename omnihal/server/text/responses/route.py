"""Runs a request to `/v1/responses` as a chat, whole or streamed."""

from collections.abc import Iterable
from itertools import count

from fastapi import APIRouter, Request, Response

from omnihal.models.protocols import as_writer
from omnihal.server.bodies import MAX_JSON_BYTES, body_limit
from omnihal.server.errors import ApiError, blaming
from omnihal.server.job import Job
from omnihal.server.json_input import JsonRoute
from omnihal.server.responses import EVENT_STREAM, StreamedReply, Write, compact_json, event, whole_response
from omnihal.server.server import Served
from omnihal.server.text.messages import with_photos
from omnihal.server.text.reply import Json, check_text
from omnihal.server.text.responses.events import ResponseBuilder
from omnihal.server.text.responses.fields import ResponseBody
from omnihal.stream import Call
from omnihal.text.results import TextChunk

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/responses")
@body_limit(MAX_JSON_BYTES)
async def responses(body: ResponseBody, request: Request, server: Served) -> Response:
    service = server.find("text", body.model, server.chat_aliases)
    writer = service.writer
    options = body.library_options(writer.sampling_temperature)
    turns = body.turns(as_writer(service.plan.processor).reads_images)
    builder, numbers = ResponseBuilder(service.model_name, body.echoed()), count()

    async def checked(job: Job) -> Call[TextChunk]:
        with blaming(body.synonyms()):
            async with with_photos(turns, service, job) as messages:
                return await check_text(writer, messages, options, body)

    async def whole(job: Job) -> bytes:
        with await checked(job) as chunks:
            chunk = await anext(chunks)
        job.output()
        *_, last = builder.add(chunk)
        return compact_json(last["response"]).encode()

    def written(events: Iterable[Json]) -> bytes:
        return b"".join([event(each | {"sequence_number": next(numbers)}, each["type"]) for each in events])

    async def streamed(job: Job, write: Write) -> None:
        with await checked(job) as chunks:
            opening = written(builder.opening())
            async for chunk in chunks:
                job.output()
                if piece := opening + written(builder.add(chunk)):
                    await write(piece)
                opening = b""

    def on_error(error: ApiError) -> bytes:
        """OpenAI's clients raise at an event that has `error`."""
        said = error.body()
        return written([said | {"type": "error", "error": said}, builder.failed(error.detail)])

    if body.stream:
        return StreamedReply(service, streamed, EVENT_STREAM, on_error=on_error)
    return whole_response([await service.run(whole, request.receive)], "application/json")
