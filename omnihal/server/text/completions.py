"""`POST /v1/completions`: a prompt goes to the model as it is, with no chat template."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from omnihal.models.text import TextOptions
from omnihal.server.errors import ApiError
from omnihal.server.job import Run
from omnihal.server.schema import Items
from omnihal.server.service import Served
from omnihal.server.text.fields import MAX_CHOICES, Likeliest, TextBody
from omnihal.server.text.reply import Json, Names, Usage, counted, reply
from omnihal.server.text.tokens import alternatives, finite, token_name
from omnihal.server.unsupported import UNSUPPORTED
from omnihal.text.results import Logprobs, TextChunk
from omnihal.text.writer import Writer

router = APIRouter()

_NAMES = Names("cmpl", "text_completion", "text_completion")


class CompletionBody(TextBody):
    prompt: str | Items[str] | Items[int] | Items[Items[int]]
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = 16
    echo: bool | None = None
    logprobs: Likeliest | None = None
    prompt_logprobs: Likeliest | None = None
    best_of: int | None = None

    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if not all(prompts):
            raise ApiError(400, "the prompt is empty", param="prompt")
        if (count := len(prompts) * (self.n or 1)) > MAX_CHOICES:
            message = f"the prompts times n make {count} choices; ask for at most {MAX_CHOICES}"
            raise ApiError(400, message, param="prompt")
        return prompts


@router.post("/v1/completions")
async def completions(body: CompletionBody, request: Request, service: Served) -> Response:
    service.check_kind("text")
    service.check_model(body.model)
    if body.best_of not in (None, 1, body.n):
        raise ApiError(400, "best_of is not supported; use n", param="best_of", code=UNSUPPORTED)
    wanted = [n for n in (body.prompt_logprobs, body.logprobs if body.echo else None) if n is not None]
    each = body.options(
        max_tokens=1 if body.max_tokens == 0 else body.max_tokens,  # The engine always draws one.
        logprobs=body.logprobs,
        prompt_logprobs=max(wanted, default=None),
    )
    prompts, writer = body.prompts(), service.writer
    encode = cache(writer.encode)

    def choice(prompt: str | list[int], options: TextOptions, run: Run, usage: Usage) -> Iterator[Json]:
        ids = encode(prompt) if isinstance(prompt, str) else prompt
        chunks = writer.stream(ids, options, bool(body.stream), run.cancellation)
        if body.max_tokens == 0:
            chunks = (replace(c, text="", token_ids=[], logprobs=[], finish_reason="length") for c in chunks)
        return _entries(writer, body, prompt, ids, counted(chunks, run, usage))

    choices = [partial(choice, prompt, options) for prompt in prompts for options in each]
    return await reply(service, request, body, _NAMES, choices)


def _entries(
    writer: Writer, body: CompletionBody, prompt: str | list[int], ids: list[int], chunks: Iterator[TextChunk]
) -> Iterator[Json]:
    table = _LogprobTable(writer, body.logprobs or 0)
    for index, chunk in enumerate(chunks):
        entry: Json = {"text": chunk.text, "logprobs": None, "finish_reason": chunk.finish_reason}
        if index == 0 and body.echo:
            spelt = b"".join(map(writer.token_bytes, ids)).decode(errors="replace")
            echoed = prompt if isinstance(prompt, str) else spelt
            entry["text"] = echoed + chunk.text
            if body.logprobs is not None:
                table.offset = -max(spelt.find(echoed), 0)  # The tokenizer may put a token in front.
                table.add(ids, chunk.prompt_logprobs or ())
                table.offset = len(echoed)
        if index == 0 and body.prompt_logprobs is not None:
            ranked = partial(_ranked, writer, body.prompt_logprobs)
            entry["prompt_logprobs"] = [each and ranked(each) for each in chunk.prompt_logprobs or ()]
        if body.logprobs is not None:
            table.add(chunk.token_ids, chunk.logprobs or ())
            entry["logprobs"] = table.take()
        if entry["text"] or entry["logprobs"] or chunk.finish_reason or "prompt_logprobs" in entry:
            yield entry


class _LogprobTable:
    """OpenAI's four columns. An offset counts characters of the choice's text."""

    def __init__(self, writer: Writer, likeliest: int) -> None:
        self.offset = 0
        self._writer, self._likeliest = writer, likeliest
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def add(self, ids: Sequence[int], logprobs: Sequence[Logprobs | None]) -> None:
        for id, each in zip(ids, logprobs, strict=True):
            token, own, top = self._writer.token_bytes(id), None, None
            if each:
                own, shown = finite(each.logprob), _shown(each, self._likeliest)
                top = {token_name(self._writer.token_bytes(other)): value for other, value in shown.items()}
            self._rows.append((token_name(token), own, top, max(self.offset, 0)))
            self.offset += len(self._decoder.decode(token))

    def take(self) -> Json:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}


def _shown(logprobs: Logprobs, likeliest: int) -> dict[int, float]:
    """This route always lists the token itself among the alternatives."""
    top = dict(list(logprobs.top.items())[:likeliest])
    return alternatives(replace(logprobs, top=top)) | {logprobs.token_id: finite(logprobs.logprob)}


def _ranked(writer: Writer, likeliest: int, logprobs: Logprobs) -> Json:
    """An entry of `prompt_logprobs`, in vLLM's shape. Only the likeliest tokens' ranks are known."""
    ranks = {id: rank for rank, id in enumerate(logprobs.top, 1)}
    return {
        str(id): {
            "logprob": value,
            "rank": ranks.get(id),
            "decoded_token": token_name(writer.token_bytes(id)),
        }
        for id, value in _shown(logprobs, likeliest).items()
    }
