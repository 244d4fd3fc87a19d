"""`POST /v1/chat/completions`."""

import reprlib
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from omnihal.server.bodies import MAX_JSON_BYTES, body_limit
from omnihal.server.errors import ApiError
from omnihal.server.job import Job
from omnihal.server.json_input import JsonRoute
from omnihal.server.schema import Items
from omnihal.server.server import Served
from omnihal.server.service import Service
from omnihal.server.text.chat_fields import CHAT_SYNONYMS, ChatFields
from omnihal.server.text.chat_parts import ChatParts
from omnihal.server.text.fields import Likeliest, TextBody
from omnihal.server.text.messages import Messages, Turn, read_turns, with_photos
from omnihal.server.text.pictures import picture_choices, refuse_image_fields
from omnihal.server.text.reply import Choices, Json, Names, TextChoice, check_text, reply
from omnihal.server.text.tokens import alternatives, finite, prompt_logprobs, token_fields, token_name
from omnihal.server.unsupported import UNSUPPORTED
from omnihal.text.results import Logprobs, TextChunk
from omnihal.text.writer import Writer, Writing

router = APIRouter(route_class=JsonRoute)

_NAMES = Names("chatcmpl", "chat.completion", "chat.completion.chunk")

TokenCount = Annotated[int, Field(ge=1, lt=2**31)]


class ChatBody(TextBody, ChatFields):
    messages: Messages
    include_reasoning: bool | None = None
    modalities: Items[str] | None = None
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    logprobs: bool | None = None
    top_logprobs: Likeliest | None = None

    def synonyms(self) -> dict[str, str]:
        return super().synonyms() | CHAT_SYNONYMS | {"prompt": "messages", "role": "messages"}


@router.post("/v1/chat/completions")
@body_limit(MAX_JSON_BYTES)
async def chat(body: ChatBody, request: Request, server: Served) -> Response:
    service = server.find("text", body.model, server.chat_aliases)
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    if body.prompt_logprobs and body.stream:
        raise ApiError(400, "a chat's stream has no place for prompt_logprobs", param="prompt_logprobs")
    turns = read_turns(service, body.messages)
    if _asks_for_picture(body.modalities or [], service):
        choices = replace(picture_choices(service, body, turns), first=_opening(None))
    else:
        choices = _text_choices(service, body, turns)
    return await reply(service, request, body, _NAMES, choices)


def _asks_for_picture(modalities: list[str], service: Service) -> bool:
    offered = ["text", "image"] if "image" in service.kinds else ["text"]
    if others := [each for each in modalities if each not in offered]:
        message = f"modalities asks for {reprlib.repr(others[0])}, and this model gives: {', '.join(offered)}"
        raise ApiError(400, message, param="modalities", code=UNSUPPORTED)
    return "image" in modalities


def _opening(content: str | None) -> Json:
    return {"delta": {"role": "assistant", "content": content}, "logprobs": None, "finish_reason": None}


def _text_choices(service: Service, body: ChatBody, turns: list[Turn]) -> Choices:
    each = body.options(
        service.writer.sampling_temperature,
        max_tokens=body.token_limit(body.max_completion_tokens, body.max_tokens),
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        prompt_logprobs=None if body.stream else body.prompt_logprobs,
        **body.chat_options(),
    )
    refuse_image_fields(service, body)
    writer = service.writer

    async def check(job: Job) -> list[_Message]:
        async with with_photos(turns, service, job) as messages:
            calls = [await check_text(writer, messages, options, body) for options in each]
        return [_Message(call, writer, body) for call in calls]

    return Choices(len(each), check, _opening(""))


class _Message(TextChoice):
    def __init__(self, chunks: Writing, writer: Writer, body: ChatBody) -> None:
        super().__init__(chunks)
        self._writer, self._body, self._streamed = writer, body, bool(body.stream)
        if body.return_token_ids:
            self.of_prompt = {"prompt_token_ids": chunks.prompt_ids}
        is_named = body.tool_choice not in (None, "auto", "required")
        self._parts = ChatParts(body.include_reasoning is not False, is_named)

    def entries(self, chunk: TextChunk) -> list[Json]:
        entries = self._said(chunk)
        if chunk.prompt_logprobs is not None:
            scores = prompt_logprobs(self._writer, self._body.prompt_logprobs or 0, chunk)
            self.of_prompt = {**self.of_prompt, "prompt_logprobs": scores}
        if of_tokens := token_fields(chunk, self._body.return_token_ids):
            entries = entries or [{"delta": {}, "logprobs": None, "finish_reason": None}]
            entries[0] |= of_tokens
        return entries

    def _said(self, chunk: TextChunk) -> list[Json]:
        """In a stream the finish comes in an entry of its own, as OpenAI sends it."""
        logprobs = None if chunk.logprobs is None else _logprobs(self._writer, chunk.logprobs)
        if not self._streamed:
            message = {"role": "assistant", "content": chunk.text, "refusal": None}
            message = message | self._parts.message(chunk)
            reason = self._parts.finish_reason(chunk.finish_reason)
            return [{"message": message, "logprobs": logprobs, "finish_reason": reason}]
        entries: list[Json] = []
        if chunk.reasoning or chunk.partial_calls:
            for delta in self._parts.deltas(chunk) or [{}] * bool(logprobs):
                entries.append(
                    {"delta": delta, "logprobs": None if entries else logprobs, "finish_reason": None}
                )
        elif chunk.text or chunk.logprobs:
            entries.append({"delta": {"content": chunk.text}, "logprobs": logprobs, "finish_reason": None})
        if chunk.finish_reason:
            reason = self._parts.finish_reason(chunk.finish_reason)
            entries.append({"delta": {}, "logprobs": None, "finish_reason": reason})
        return entries


def _logprobs(writer: Writer, logprobs: list[Logprobs]) -> Json:
    def entry(id: int, logprob: float) -> Json:
        token = writer.token_bytes(id)
        return {"token": token_name(token), "logprob": finite(logprob), "bytes": list(token)}

    content = [
        entry(each.token_id, each.logprob) | {"top_logprobs": [entry(*x) for x in alternatives(each).items()]}
        for each in logprobs
    ]
    return {"content": content, "refusal": None}
