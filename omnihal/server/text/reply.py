"""Runs a request's choices side by side, and writes them as one reply or as a stream."""

import json
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import Request, Response

from omnihal.server.errors import blaming
from omnihal.server.job import Run
from omnihal.server.responses import EVENT_STREAM, Allowance, JobResponse, event, json_response
from omnihal.server.service import Service
from omnihal.server.text.fields import TextBody
from omnihal.text.results import TextChunk

Json = dict[str, Any]


@dataclass
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0


Choice = Callable[[Run, Usage], Iterator[Json]]
"""Checks its request when called. Yields an entry of `choices` for each chunk, all but its index."""


@dataclass(frozen=True)
class Names:
    id_prefix: str
    whole: str
    chunk: str


def counted(chunks: Generator[TextChunk, None, None], run: Run, usage: Usage) -> Iterator[TextChunk]:
    with closing(chunks):
        for chunk in chunks:
            run.output()
            usage.prompt_tokens = chunk.prompt_tokens
            usage.completion_tokens += len(chunk.token_ids)
            yield chunk


async def reply(
    service: Service,
    request: Request,
    body: TextBody,
    names: Names,
    choices: Sequence[Choice],
    first: Json | None = None,
    keep_alive: bool = False,
) -> Response:
    """The `n` choices of a prompt are next to each other. A stream opens with `first` for each choice."""
    head = {
        "id": f"{names.id_prefix}-{uuid.uuid4().hex}",
        "object": names.chunk if body.stream else names.whole,
        "created": int(time.time()),
        "model": service.model_name,
    }
    usages = [Usage() for _ in choices]

    def entries(index: int, run: Run) -> Iterator[Json]:
        with blaming(body.synonyms()):
            checked = choices[index](run, usages[index])
        return ({"index": index} | entry for entry in checked)

    def usage() -> Json:
        prompt = sum(each.prompt_tokens for each in usages[:: body.n or 1])
        completion = sum(each.completion_tokens for each in usages)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    if not body.stream:
        allowance = Allowance(None)

        def written(index: int, run: Run) -> Iterator[tuple[int, bytes]]:
            return ((index, _encoded(entry, allowance)) for entry in entries(index, run))

        results = await service.start(*(partial(written, i) for i in range(len(choices)))).collect(request)
        return json_response(head | {"usage": usage()}, "choices", [each for _, each in sorted(results)])

    with_usage = bool(body.stream_options and body.stream_options.include_usage)
    if with_usage:
        head["usage"] = None

    def events(index: int, run: Run) -> Iterator[bytes]:
        return (event(head | {"choices": [entry]}) for entry in entries(index, run))

    def ending() -> bytes:
        return (event(head | {"choices": [], "usage": usage()}) if with_usage else b"") + b"data: [DONE]\n\n"

    # OpenAI's clients fail unless the choices first appear in order.
    openings = [event(head | {"choices": [{"index": i} | first]}) for i in range(len(choices)) if first]
    job = service.start(*(partial(events, i) for i in range(len(choices))))
    await job.started(request)
    return JobResponse(
        job,
        EVENT_STREAM,
        on_error=lambda error: event({"error": error.body()}),
        ending=ending,
        opening=b"".join(openings),
        keep_alive=keep_alive,
    )


def _encoded(entry: Json, allowance: Allowance) -> bytes:
    encoded = json.dumps(entry, allow_nan=False).encode()
    allowance.take(len(encoded))
    return encoded
