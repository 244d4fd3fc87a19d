"""Runs text requests, and turns the engine's outputs into text."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import cast

from omnihal.models.protocols import Writes
from omnihal.models.protocols.text import CONSTRAINTS, Prompt, Reply, TextOptions
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.extra_outputs import ExtraOutputs
from omnihal.runtime.messages import FinishReason, Output, Request
from omnihal.runtime.worker.caller import Caller
from omnihal.runtime.worker.client import Client
from omnihal.runtime.worker.pools import Pool
from omnihal.runtime.worker.request_handle import RequestHandle
from omnihal.stream import Call
from omnihal.text.results import Text, TextChunk, plain_chunk
from omnihal.transfers import Prefill, Transfers, checked_kv

QUICK_LENGTH = 2048
"""Characters or tokens that take about a millisecond, and so are not worth another thread."""
_MESSAGE_LENGTH = 64
"""What a message's turn through the chat template costs, in characters."""
_BESIDE_CONTENT = ("tool_calls", "reasoning", "reasoning_content")
_Submit = Callable[[Request, Caller], Awaitable[RequestHandle]]


class Writer:
    def __init__(self, processor: Writes, client: Client, transfers: Transfers) -> None:
        self._processor, self._client, self._transfers = processor, client, transfers
        self._most_tokenized = max(2 * processor.model_config.max_context, 2**18)
        """More than fits, since programs count tokens to cut a prompt down."""

    async def write(self, prompt: Prompt, options: TextOptions, caller: Caller) -> Text:
        return await (await self.stream(prompt, options, caller, streamed=False)).whole()

    async def stream(
        self,
        prompt: Prompt,
        options: TextOptions,
        caller: Caller,
        streamed: bool = True,
        most_tokens: int = 1,
    ) -> "Writing":
        """Checks its arguments. It gives one chunk, unless `streamed`.

        A reader that has fallen behind gets up to `most_tokens` in a chunk.
        """
        request, text = await self._check(prompt, options, caller, streamed)
        submit = partial(self._submit, checked_kv(options.get("kv")))
        return Writing(submit, caller, request, text, most_tokens if streamed else None)

    async def prefill(self, prompt: Prompt, options: TextOptions, caller: Caller) -> bytes:
        request, _ = await self._check(prompt, options, caller, streamed=False)
        return await self._transfers.send(Prefill(request.prompt, request.cache_salt), caller)

    @property
    def sampling_temperature(self) -> float:
        """Of a request that asks to sample and gives none."""
        return self._processor.sampling_temperature

    def encode(self, text: str) -> list[int]:
        """A whole prompt, with no chat template around it. Special tokens typed in it count."""
        return self._processor.encode(text, self._client.ready.limits.max_context)

    def tokenize(self, prompt: Prompt, options: TextOptions) -> list[int]:
        return self._processor.tokenize(prompt, options, self._most_tokenized)

    def tokenize_text(self, text: str, start: bool) -> list[int]:
        return self._processor.encode(text, self._most_tokenized, start)

    def detokenize(self, ids: Iterable[int]) -> str:
        if not isinstance(ids, Iterable) or isinstance(ids, str | bytes | Mapping):
            raise InvalidRequest(f"ids must be a list of integers, not {type(ids).__name__}")
        if len(listed := list(islice(ids, self._most_tokenized + 1))) > self._most_tokenized:
            raise InvalidRequest(f"ids has over {self._most_tokenized} tokens; give fewer at a time")
        return self._processor.detokenize(listed)

    def adds_text(self, id: int) -> bool:
        return self._processor.adds_text(id)

    def token_bytes(self, id: int) -> bytes:
        """They may be part of a character. A special token gives its name."""
        return self._processor.token_bytes(id)

    async def _submit(self, kv: bytes | None, request: Request, caller: Caller) -> RequestHandle:
        prefill = Prefill(request.prompt, request.cache_salt)
        needs_pass = request.output_options.of_prompt  # Its prompt is computed, whatever KV there is.
        if not needs_pass and (received := await self._transfers.receive(prefill, kv, caller)):
            request = replace(request, kv=received.kv)
        return self._client.submit(request, caller)

    async def _check(
        self, prompt: Prompt, options: TextOptions, caller: Caller, streamed: bool
    ) -> tuple[Request, Reply]:
        self._client.check_awake()
        pool = _pool_for(prompt, options) if caller.loop else None
        return await caller.offload(pool, self._checked, prompt, options, streamed)

    def _checked(self, prompt: Prompt, options: TextOptions, streamed: bool) -> tuple[Request, Reply]:
        request = self._processor.request(prompt, options, self._client.ready.limits.max_context, streamed)
        text = self._processor.reply_text(prompt, options, request)
        if text.has_stop_strings:  # They are found here, so each token must come as soon as it is sampled.
            request = replace(request, watched=True)
        return request, text


class Writing(Call[TextChunk]):
    def __init__(
        self, submit: _Submit, caller: Caller, request: Request, text: Reply, most_tokens: int | None
    ) -> None:
        """With no `most_tokens`, the whole reply is one chunk."""
        super().__init__(caller)
        self._submit, self._request, self._text, self._most_tokens = submit, request, text, most_tokens
        self._handle: RequestHandle | None = None
        self._prompt_tokens, self._cached_tokens = len(request.prompt), 0
        self._has_extras = request.output_options.of_outputs or request.output_options.of_prompt
        self._is_plain = not (self._has_extras or text.parser)

    @property
    def prompt_ids(self) -> list[int]:
        """Each of a photo's tokens has the same id, which only stands in for it."""
        return list(self._request.prompt.inputs[:, 0].tolist())

    async def whole(self) -> Text:
        fields = vars(await self.__anext__())
        return Text(**{name: value for name, value in fields.items() if name != "partial_calls"})

    async def _next(self) -> TextChunk:
        if (handle := self._handle) is None:
            handle = self._handle = await self._submit(self._request, self._caller)
        first = handle.poll() or await handle.next()
        assert isinstance(first, Output)
        outputs = [first, *handle.more_outputs((self._most_tokens or 1) - 1)]
        if self._text.has_stop_strings:
            text, reason = await self._up_to_a_stop(handle, outputs)
            ids = _ids(outputs)
        else:
            ids, reason = _ids(outputs), outputs[-1].finish_reason
            if len(ids) > QUICK_LENGTH:
                text = await self._caller.offload("outputs", self._text.add, ids, reason is not None)
            else:
                text = self._text.add(ids, reason is not None)
        self._ended = reason is not None
        cached = self._cached_tokens = self._cached_tokens or first.cached_tokens
        if self._is_plain:
            return plain_chunk(text, ids, reason, self._prompt_tokens, cached)
        parts = self._text.parser.take() if self._text.parser else (None, 0, None, None)
        chunk = TextChunk(text, ids, reason, self._prompt_tokens, None, None, None, cached, *parts)
        return self._with_extras(chunk, Output.join(outputs)) if self._has_extras else chunk

    async def _up_to_a_stop(
        self, handle: RequestHandle, outputs: list[Output]
    ) -> tuple[str, FinishReason | None]:
        """Drops the `outputs` after a stop string. For a whole reply, it adds those that are yet to come."""
        pieces = []
        for count, output in enumerate(outputs, 1):
            pieces.append(self._text.add(_ids([output]), output.finish_reason is not None))
            if self._text.stopped:
                del outputs[count:]
                return "".join(pieces), "stop"
            if not (self._most_tokens or output.finish_reason):
                outputs.append(cast(Output, await handle.next()))
        return "".join(pieces), output.finish_reason

    def _with_extras(self, chunk: TextChunk, output: Output) -> TextChunk:
        of_prompt, scores = output.prompt_extras, None
        if of_prompt.logprobs is not None:
            pairs = zip([None, *of_prompt.logprobs], self._request.prompt.is_token, strict=True)
            scores = [score if is_token else None for score, is_token in pairs]
        extras = ExtraOutputs.join([replace(of_prompt, logprobs=None), output.extras])
        return replace(chunk, prompt_logprobs=scores, **vars(extras))


def _ids(outputs: list[Output]) -> list[int]:
    return [id for output in outputs for id in output.ids.ravel().tolist()]


def _pool_for(prompt: object, options: TextOptions) -> Pool | None:
    """Where to check a request, which may be of any shape so far. None if that is quick."""
    length = len(prompt) if isinstance(prompt, str | list | tuple) else QUICK_LENGTH + 1
    has_photos = options.get("images") is not None
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        for message in prompt:
            if isinstance(message, Mapping):
                content = message.get("content")
                length += _MESSAGE_LENGTH + (len(content) if isinstance(content, str) else QUICK_LENGTH)
                length += QUICK_LENGTH * any(map(message.get, _BESIDE_CONTENT))
                has_photos |= message.get("images") is not None
    if has_photos:
        return "photos"
    if options.get("tools") or any(options.get(name) is not None for name in CONSTRAINTS):
        return "grammars"
    if isinstance(variables := options.get("template_options"), Mapping):
        length += sum(_MESSAGE_LENGTH if isinstance(v, bool) else QUICK_LENGTH for v in variables.values())
    return "inputs" if length > QUICK_LENGTH else None
