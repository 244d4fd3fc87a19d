"""`POST /v1/completions`: a prompt goes to the model as it is, with its special tokens and no template."""

import asyncio
import codecs
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from omnihal.runtime.worker.pools import Pool, offload
from omnihal.server.errors import ApiError
from omnihal.server.job import Job
from omnihal.server.json_input import JsonRoute
from omnihal.server.schema import Items
from omnihal.server.server import Served
from omnihal.server.text.fields import MAX_CHOICES, Likeliest, TextBody
from omnihal.server.text.reply import Choices, Json, Names, TextChoice, check_text, reply
from omnihal.server.text.tokens import finite, prompt_logprobs, token_fields, token_name, with_own_token
from omnihal.server.unsupported import UNSUPPORTED
from omnihal.stream import Call
from omnihal.text.results import Logprobs, TextChunk
from omnihal.text.writer import QUICK_LENGTH, Writer

router = APIRouter(route_class=JsonRoute)

_NAMES = Names("cmpl", "text_completion", "text_completion")


class CompletionBody(TextBody):
    prompt: str | Items[str] | Items[int] | Items[Items[int]]
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = 16
    echo: bool | None = None
    logprobs: Likeliest | None = None
    best_of: int | None = None

    def reply_limit(self) -> int | None:
        """`n_predict` replaces the default of `max_tokens`."""
        replaced = self.n_predict is not None and "max_tokens" not in self.model_fields_set
        return self.token_limit(None if replaced else self.max_tokens)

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
async def completions(body: CompletionBody, request: Request, server: Served) -> Response:
    service = server.find("text", body.model)
    if body.best_of not in (None, 1, body.n):
        raise ApiError(400, "best_of is not supported; use n", param="best_of", code=UNSUPPORTED)
    likeliest = [n for n in (body.prompt_logprobs, body.logprobs if body.echo else None) if n is not None]
    max_tokens = body.reply_limit()
    each = body.options(
        service.writer.sampling_temperature,
        max_tokens=1 if max_tokens == 0 else max_tokens,  # The engine always samples one.
        logprobs=body.logprobs,
        prompt_logprobs=max(likeliest, default=None),
    )
    prompts, writer = body.prompts(), service.writer

    async def check(job: Job) -> list[_Completion]:
        choices: list[_Completion] = []
        for prompt in prompts:
            if choices:
                await asyncio.sleep(0)  # Each check is quick, but there may be 128.
            pool: Pool | None = "inputs" if len(prompt) > QUICK_LENGTH else None
            ids = await offload(pool, writer.encode, prompt) if isinstance(prompt, str) else prompt
            calls = [await check_text(writer, ids, options, body) for options in each]
            choices += [_Completion(call, writer, body, prompt, ids) for call in calls]
        return choices

    return await reply(service, request, body, _NAMES, Choices(len(prompts) * len(each), check))


class _Completion(TextChoice):
    def __init__(
        self,
        chunks: Call[TextChunk],
        writer: Writer,
        body: CompletionBody,
        prompt: str | list[int],
        ids: list[int],
    ) -> None:
        super().__init__(chunks)
        self._writer, self._body, self._prompt, self._ids = writer, body, prompt, ids
        self._table = None if body.logprobs is None else _LogprobTable(writer, body.logprobs)
        self._is_first, self._scores_only = True, body.reply_limit() == 0

    def note(self, chunk: TextChunk, job: Job) -> bool:
        return super().note(self._shown(chunk), job) or (self._is_first and bool(self._body.echo))

    def entries(self, chunk: TextChunk) -> list[Json]:
        chunk = self._shown(chunk)
        entry: Json = {"text": chunk.text, "logprobs": None, "finish_reason": chunk.finish_reason}
        if self._is_first:
            self._is_first = False
            self._add_prompt(entry, chunk)
        if self._table:
            self._table.add(chunk.token_ids, chunk.logprobs or (), self._body.skip_special_tokens is False)
            entry["logprobs"] = self._table.take()
        if of_tokens := token_fields(chunk, self._body.return_token_ids):
            return [entry | of_tokens]
        says_something = entry["text"] or self._table or chunk.finish_reason or "prompt_logprobs" in entry
        return [entry] if says_something else []

    def _shown(self, chunk: TextChunk) -> TextChunk:
        if self._scores_only:
            kept = chunk.kept_tokens and []
            return replace(
                chunk, text="", token_ids=[], logprobs=[], kept_tokens=kept, finish_reason="length"
            )
        return chunk

    def _add_prompt(self, entry: Json, chunk: TextChunk) -> None:
        if self._body.echo:
            decoded = b"".join(map(self._writer.token_bytes, self._ids)).decode(errors="replace")
            echoed = self._prompt if isinstance(self._prompt, str) else decoded
            entry["text"] = echoed + chunk.text
            if table := self._table:
                table.offset = -max(decoded.find(echoed), 0)  # The tokenizer may put a token in front.
                table.add(self._ids, chunk.prompt_logprobs or (), with_special=True)
                table.offset = len(echoed)
        if self._body.prompt_logprobs is not None:
            entry["prompt_logprobs"] = prompt_logprobs(self._writer, self._body.prompt_logprobs, chunk)
        if self._body.return_token_ids:
            entry["prompt_token_ids"] = self._ids


class _LogprobTable:
    """OpenAI's four columns. An offset counts characters of the choice's text."""

    def __init__(self, writer: Writer, likeliest: int) -> None:
        self.offset = 0
        self._writer, self._likeliest = writer, likeliest
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def add(self, ids: Sequence[int], logprobs: Sequence[Logprobs | None], with_special: bool) -> None:
        """`with_special` says that the text holds the special tokens, as an echoed prompt's does."""
        for id, each in zip(ids, logprobs, strict=True):
            token, own, top = self._writer.token_bytes(id), None, None
            if each:
                own, shown = finite(each.logprob), with_own_token(each, self._likeliest)
                top = {token_name(self._writer.token_bytes(other)): value for other, value in shown.items()}
            self._rows.append((token_name(token), own, top, max(self.offset, 0)))
            if with_special or self._writer.adds_text(id):
                self.offset += len(self._decoder.decode(token))

    def take(self) -> Json:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}
