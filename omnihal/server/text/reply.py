"""Runs a request's choices side by side, and writes them as one reply or as a stream."""

import asyncio
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fastapi import Request, Response

from omnihal.models.protocols.text import Prompt, TextOptions
from omnihal.runtime.worker.caller import LoopCaller
from omnihal.runtime.worker.pools import offload
from omnihal.server.errors import blaming
from omnihal.server.job import Job, together
from omnihal.server.responses import (
    EVENT_STREAM,
    Allowance,
    StreamedReply,
    Write,
    compact_json,
    event,
    json_response,
)
from omnihal.server.service import Service
from omnihal.server.text.fields import TextBody
from omnihal.stream import Call
from omnihal.text.results import TextChunk
from omnihal.text.writer import Writer, Writing

T = TypeVar("T")
Json = dict[str, Any]

MOST_TOKENS_IN_AN_EVENT = 256
"""A stream that has fallen behind the engine catches up by sending several tokens at once."""
_QUICK_LOGPROBS, _QUICK_IDS = 16, 4096


class Choice(ABC, Generic[T]):
    """One that has passed its checks. It turns each chunk into entries of `choices`, all but their index."""

    prompt_tokens = completion_tokens = cached_tokens = 0
    of_prompt: Mapping[str, Any] = {}
    """The first choice's goes beside `choices`: in a whole reply, or in a stream's first event."""

    def __init__(self, chunks: Call[T]) -> None:
        self.chunks = chunks

    @abstractmethod
    def note(self, chunk: T, job: Job) -> bool:
        """Counts the chunk, and says whether its entries are too slow to make on the event loop."""

    @abstractmethod
    def entries(self, chunk: T) -> list[Json]: ...


class TextChoice(Choice[TextChunk]):
    def note(self, chunk: TextChunk, job: Job) -> bool:
        job.output()
        self.prompt_tokens, self.cached_tokens = chunk.prompt_tokens, chunk.cached_tokens
        self.completion_tokens += len(chunk.token_ids)
        routes = 0 if chunk.routed_experts is None else len(chunk.routed_experts)
        is_long = max(len(chunk.logprobs or ()), routes) > _QUICK_LOGPROBS
        return is_long or bool(chunk.prompt_logprobs) or sum(map(len, chunk.kept_tokens or ())) > _QUICK_IDS


@dataclass(frozen=True)
class Choices:
    count: int
    check: Callable[[Job], Awaitable[Sequence[Choice[Any]]]]
    """All are checked before any starts. The `n` choices of a prompt are next to each other."""
    first: Json | None = None
    """A stream opens with it, for each choice."""
    are_slow: bool = False
    """A stream then begins as soon as they are checked, and fills its silences."""


@dataclass(frozen=True)
class Names:
    id_prefix: str
    whole: str
    chunk: str


async def check_text(writer: Writer, prompt: Prompt, options: TextOptions, body: TextBody) -> Writing:
    if (body.n or 1) > 1:
        await asyncio.sleep(0)  # Each check is quick, but there may be 128.
    return await writer.stream(prompt, options, LoopCaller(), bool(body.stream), MOST_TOKENS_IN_AN_EVENT)


async def reply(
    service: Service, request: Request, body: TextBody, names: Names, choices: Choices
) -> Response:
    head = {
        "id": f"{names.id_prefix}-{uuid.uuid4().hex}",
        "object": names.chunk if body.stream else names.whole,
        "created": int(time.time()),
        "model": service.model_name,
    }
    checked: list[Choice[Any]] = []

    async def check(job: Job) -> None:
        with blaming(body.synonyms()):
            checked.extend(await choices.check(job))

    def usage() -> Json:
        prompts = checked[:: body.n or 1]
        prompt = sum(each.prompt_tokens for each in prompts)
        completion = sum(each.completion_tokens for each in checked)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }

    async def whole(job: Job) -> list[bytes]:
        await check(job)
        allowance = Allowance(None)
        return await together(_whole(job, index, each, allowance) for index, each in enumerate(checked))

    if not body.stream:
        entries = await service.run(whole, request.receive, choices.count)
        return json_response({**head, **checked[0].of_prompt, "usage": usage()}, "choices", entries)

    with_usage = bool(body.stream_options and body.stream_options.include_usage)
    if with_usage:
        head["usage"] = None

    async def streamed(job: Job, write: Write) -> None:
        await check(job)
        if choices.are_slow:
            await write(b"")
        await together(_stream(job, write, head, index, each) for index, each in enumerate(checked))

    def ending() -> bytes:
        return (event(head | {"choices": [], "usage": usage()}) if with_usage else b"") + b"data: [DONE]\n\n"

    def opening() -> bytes:
        """OpenAI's clients fail unless the choices first appear in order."""
        if (first := choices.first) is None:
            return b""
        tops = [{**head, **checked[0].of_prompt}, *[head] * (choices.count - 1)]
        return b"".join(event(top | {"choices": [{"index": i} | first]}) for i, top in enumerate(tops))

    return StreamedReply(
        service,
        streamed,
        EVENT_STREAM,
        places=choices.count,
        opening=opening,
        ending=ending,
        on_error=lambda error: event({"error": error.body()}),
        keep_alive=choices.are_slow,
    )


async def _whole(job: Job, index: int, choice: Choice[T], allowance: Allowance) -> bytes:
    def written(chunk: T) -> bytes:
        entries = ({"index": index} | entry for entry in choice.entries(chunk))
        return "".join(json.dumps(entry, allow_nan=False) for entry in entries).encode()

    with choice.chunks as chunks:
        async for chunk in chunks:  # Only the last has an entry.
            entry = await offload("outputs" if choice.note(chunk, job) else None, written, chunk)
    allowance.take(len(entry))
    return entry


async def _stream(job: Job, write: Write, head: Json, index: int, choice: Choice[T]) -> None:
    start = f'data: {compact_json(head)[:-1]},"choices":[{{"index":{index},'

    def events(chunk: T) -> bytes:
        return "".join(
            [f"{start}{compact_json(entry)[1:]}]}}\n\n" for entry in choice.entries(chunk)]
        ).encode()

    with choice.chunks as chunks:
        async for chunk in chunks:
            if piece := await offload("outputs", events, chunk) if choice.note(chunk, job) else events(chunk):
                await write(piece)
