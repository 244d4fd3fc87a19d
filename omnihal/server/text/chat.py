"""`POST /v1/chat/completions`."""

import reprlib
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from omnihal.models.sensenova import MOST_IMAGES
from omnihal.models.text import MOST_MESSAGES, TextOptions
from omnihal.server.bodies import MAX_JSON_BYTES, body_limit
from omnihal.server.errors import ApiError
from omnihal.server.job import Run
from omnihal.server.photos import Photos
from omnihal.server.schema import Items
from omnihal.server.service import Served, Service
from omnihal.server.text.fields import Likeliest, TextBody
from omnihal.server.text.messages import Message, Turn
from omnihal.server.text.pictures import picture_choices, refuse_image_fields
from omnihal.server.text.reply import Choice, Json, Names, Usage, counted, reply
from omnihal.server.text.tokens import alternatives, finite, token_name
from omnihal.server.unsupported import UNSUPPORTED
from omnihal.text.results import TextChunk
from omnihal.text.writer import Writer

router = APIRouter()

_NAMES = Names("chatcmpl", "chat.completion", "chat.completion.chunk")

TokenCount = Annotated[int, Field(ge=1, lt=2**31)]


class ChatBody(TextBody):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    modalities: Items[str] | None = None
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    logprobs: bool | None = None
    top_logprobs: Likeliest | None = None

    def synonyms(self) -> dict[str, str]:
        return super().synonyms() | {"prompt": "messages", "role": "messages"}


@router.post("/v1/chat/completions")
@body_limit(MAX_JSON_BYTES)
async def chat(body: ChatBody, request: Request, service: Served) -> Response:
    service.check_kind("text")
    service.check_model(body.model)
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    sees = service.kind == "image"
    turns = [message.turn(f"messages[{i}]", sees) for i, message in enumerate(body.messages)]
    if not _asks_for_picture(body.modalities or [], service):
        return await reply(service, request, body, _NAMES, _text_choices(service, body, turns), _opening(""))
    choices = picture_choices(service, body, turns)
    return await reply(service, request, body, _NAMES, choices, _opening(None), keep_alive=True)


def _asks_for_picture(modalities: list[str], service: Service) -> bool:
    offered = ["text", "image"] if service.kind == "image" else ["text"]
    if others := [each for each in modalities if each not in offered]:
        message = f"modalities asks for {reprlib.repr(others[0])}, and this model gives: {', '.join(offered)}"
        raise ApiError(400, message, param="modalities", code=UNSUPPORTED)
    return "image" in modalities


def _opening(content: str | None) -> Json:
    return {"delta": {"role": "assistant", "content": content}, "logprobs": None, "finish_reason": None}


def _text_choices(service: Service, body: ChatBody, turns: list[Turn]) -> list[Choice]:
    each = body.options(
        max_tokens=min(filter(None, (body.max_completion_tokens, body.max_tokens)), default=None),
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )
    refuse_image_fields(service, body)
    photos = Photos({param: url for turn in turns for param, url in turn.photos.items()}, service.options)
    if len(photos.sources) > MOST_IMAGES:
        raise ApiError(400, f"a chat may hold at most {MOST_IMAGES} images; send fewer", param="messages")
    writer, streamed = service.writer, bool(body.stream)

    def choice(options: TextOptions, run: Run, usage: Usage) -> Iterator[Json]:
        with photos.opened(run) as files:
            messages: Any = [turn.message(files) for turn in turns]
            chunks = counted(writer.stream(messages, options, streamed, run.cancellation), run, usage)
        return _deltas(writer, chunks) if streamed else (_whole(writer, chunk) for chunk in chunks)

    return [partial(choice, options) for options in each]


def _whole(writer: Writer, chunk: TextChunk) -> Json:
    message = {"role": "assistant", "content": chunk.text, "refusal": None}
    return {"message": message, "logprobs": _logprobs(writer, chunk), "finish_reason": chunk.finish_reason}


def _deltas(writer: Writer, chunks: Iterator[TextChunk]) -> Iterator[Json]:
    """The finish comes in a chunk of its own, as OpenAI sends it."""
    for chunk in chunks:
        if chunk.text or chunk.logprobs:
            logprobs = _logprobs(writer, chunk)
            yield {"delta": {"content": chunk.text}, "logprobs": logprobs, "finish_reason": None}
        if chunk.finish_reason:
            yield {"delta": {}, "logprobs": None, "finish_reason": chunk.finish_reason}


def _logprobs(writer: Writer, chunk: TextChunk) -> Json | None:
    def entry(id: int, logprob: float) -> Json:
        token = writer.token_bytes(id)
        return {"token": token_name(token), "logprob": finite(logprob), "bytes": list(token)}

    if chunk.logprobs is None:
        return None
    content = [
        entry(each.token_id, each.logprob) | {"top_logprobs": [entry(*x) for x in alternatives(each).items()]}
        for each in chunk.logprobs
    ]
    return {"content": content, "refusal": None}
