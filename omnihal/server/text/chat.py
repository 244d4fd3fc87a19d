"""`POST /v1/chat/completions`."""

import reprlib
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from omnihal.models.text import TextOptions
from omnihal.server.bodies import Items
from omnihal.server.errors import ApiError
from omnihal.server.job import Run
from omnihal.server.service import Served
from omnihal.server.text.fields import Fields, Likeliest, TextBody
from omnihal.server.text.reply import Json, Names, Usage, counted, reply
from omnihal.server.text.tokens import alternatives, finite, token_name
from omnihal.server.unsupported import MESSAGE, refuse_unsupported
from omnihal.text.results import TextChunk
from omnihal.text.writer import Writer

router = APIRouter()

MAX_MESSAGES = 10_000
_NAMES = Names("chatcmpl", "chat.completion", "chat.completion.chunk")
_ROLE = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

TokenCount = Annotated[int, Field(ge=1, lt=2**31)]


class Part(Fields):
    type: str
    text: str | None = None


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Part] | None = None

    def turn(self, where: str) -> dict[str, str]:
        refuse_unsupported(self.model_extra, MESSAGE, f"{where}.")
        content = self.content
        if content is None and self.role != "assistant":
            raise ApiError(400, f"{where} has no content", param=f"{where}.content")
        if isinstance(content, list):
            content = "\n".join(_text(part, f"{where}.content[{i}]") for i, part in enumerate(content))
        return {"role": "system" if self.role == "developer" else self.role, "content": content or ""}


class ChatBody(TextBody):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    logprobs: bool | None = None
    top_logprobs: Likeliest | None = None


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, request: Request, service: Served) -> Response:
    service.check_kind("text")
    service.check_model(body.model)
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    each = body.options(
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )
    turns = [message.turn(f"messages[{i}]") for i, message in enumerate(body.messages)]
    writer, streamed = service.writer, bool(body.stream)

    def choice(options: TextOptions, run: Run, usage: Usage) -> Iterator[Json]:
        chunks = counted(writer.stream(turns, options, streamed, run.cancellation), run, usage)
        return _deltas(writer, chunks) if streamed else (_whole(writer, chunk) for chunk in chunks)

    return await reply(service, request, body, _NAMES, [partial(choice, options) for options in each], _ROLE)


def _text(part: Part, where: str) -> str:
    if part.type != "text":
        message = f"{where} is of type {reprlib.repr(part.type)}, and this model reads only text"
        raise ApiError(400, message, param=where, code="unsupported_parameter")
    if part.text is None:
        raise ApiError(400, f"{where} has no text", param=f"{where}.text")
    return part.text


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
