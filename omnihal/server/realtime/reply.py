"""A response that the text model writes, and that is spoken while it is written."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial

from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.worker.caller import LoopCaller
from omnihal.runtime.worker.pools import offload
from omnihal.server.job import Job, together
from omnihal.server.realtime.history import Entry, as_messages
from omnihal.server.realtime.outbox import new_id
from omnihal.server.realtime.response import Asked, Response
from omnihal.server.service import Service
from omnihal.text.results import TextChunk, ToolCall
from omnihal.text.writer import Writer

REPLY_TOKENS = 512
"""The room that a prompt leaves for a reply of no stated length."""
FIRST_FRAMES = 3
"""Sent together. A frame takes a token, and on a busy device the next word can take longer than one plays."""
_TEMPLATE_TOKENS, _MESSAGE_TOKENS = 512, 32
"""More than a chat template adds."""


class Reply(Response):
    def __init__(self, asked: Asked, writer: Service, entries: Sequence[Entry]) -> None:
        super().__init__(asked)
        self._service, self._entries, self._options = writer, list(entries), asked.config.text_options()
        self._pieces: asyncio.Queue[str | None] = asyncio.Queue()
        self._has_words = asyncio.Event()
        """Also set when the text has ended with none."""
        self._last: TextChunk | None = None
        self._written = 0
        self.size = sum(len(entry.text) for entry in entries)

    async def _make(self) -> None:
        if not self._options.get("tools"):  # Otherwise it may have no message.
            await self._open_message()
        for entry in self._entries:
            if failure := await entry.heard():
                raise failure
        writing = self._service.run(partial(self._write, self._service.writer))
        await together([writing, self._speak_along()] if self.asked.config.speaks else [writing])

    async def _write(self, writer: Writer, job: Job) -> None:
        messages = await self._prompt(writer)
        with await writer.stream(messages, self._options, LoopCaller(), most_tokens=16) as chunks:
            async for chunk in chunks:
                job.output()
                self._last, self._written = chunk, self._written + len(chunk.token_ids)
                if text := chunk.text if self.voiced.text else chunk.text.lstrip():
                    await job.send(self._add_text(text))
                for call in chunk.tool_calls or ():
                    await job.send(self._add_call(call))
        self._pieces.put_nowait(None)
        self._has_words.set()

    async def _speak_along(self) -> None:
        async def pieces() -> AsyncIterator[str]:
            while (piece := await self._pieces.get()) is not None:
                yield piece

        fields = self.asked.config.voice
        if fields.initial_codec_chunk_frames is None:
            fields = fields.model_copy(update={"initial_codec_chunk_frames": FIRST_FRAMES})
        await self._has_words.wait()
        if self.voiced.text:
            await self._speak(pieces(), fields)

    async def _add_text(self, text: str) -> None:
        if self.message not in self._output:
            await self._open_message()
        self.voiced.text += text
        self._pieces.put_nowait(text)
        self._has_words.set()
        await self._send(f"{self._words}.delta", **self._place, delta=text)

    async def _add_call(self, call: ToolCall) -> None:
        entry = Entry(
            new_id("item"), "assistant", "function_call", call.arguments, call_id=call.id, name=call.name
        )
        await self._add_item(entry)
        place = self._of_item(entry) | {"item_id": entry.id, "call_id": call.id}
        await self._send("response.function_call_arguments.delta", **place, delta=call.arguments)
        await self._send(
            "response.function_call_arguments.done", **place, name=call.name, arguments=call.arguments
        )
        await self._finish_item(entry)

    async def _prompt(self, writer: Writer) -> list[dict[str, object]]:
        """Forgets the oldest turns for good if the context is full, so that later prompts share a prefix."""
        config, context = self.asked.config, self._service.ready.limits.max_context
        room = context - min(config.max_output_tokens or REPLY_TOKENS, context // 2)
        while True:
            messages = as_messages(config.instructions, self._entries)
            size = len(
                (json.dumps(messages, ensure_ascii=False) + config.tools_json).encode()
            )  # Bounds its tokens.
            older = _older_half(self._entries)
            if not older or size + _TEMPLATE_TOKENS + _MESSAGE_TOKENS * len(messages) <= room:
                return messages
            with suppress(InvalidRequest):  # It is too long to count.
                if len(await offload("inputs", writer.tokenize, messages, self._options)) <= room:
                    return messages
            self._entries = [entry for entry in self._entries if entry not in older]
            if self.asked.conversation_id:
                self.asked.history.remove(older)

    def _said(self, status: str) -> str:
        return (
            self.voiced.text
            if self._speech.finish_reason == "stop" and status != "cancelled"
            else super()._said(status)
        )

    @property
    def _was_cut_off(self) -> bool:
        return super()._was_cut_off or bool(self._last and self._last.finish_reason == "length")

    def _usage(self) -> tuple[int, int, int]:
        return (
            (self._last.prompt_tokens, self._last.cached_tokens, self._written) if self._last else (0, 0, 0)
        )


def _older_half(entries: Sequence[Entry]) -> set[Entry]:
    """Whole turns, each from a message of the user's, and never the last. System messages stay."""
    starts = [index for index, entry in enumerate(entries) if entry.role == "user" and entry.text]
    end = starts[len(starts) // 2] if starts else 0
    return {entry for entry in entries[:end] if entry.role != "system"}
