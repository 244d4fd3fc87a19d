"""Submits the parts of a text to the engine, a few ahead of the one being read, and gives them in order."""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from omnihal.models.protocols.speech import SpeechScript
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.messages import Output
from omnihal.runtime.worker.caller import Caller, LoopCaller, ThreadCaller, call_on, complete
from omnihal.runtime.worker.client import Client
from omnihal.runtime.worker.pools import Pool
from omnihal.runtime.worker.request_handle import RequestHandle
from omnihal.speech.cleaning import may_divide_words
from omnihal.speech.order import LiveText
from omnihal.speech.parts import LONGEST, Span, Splitter, whole_parts

FRAMES_PER_TOKEN, FRAME_SECONDS = 2.5, 0.08
"""For guessing how long a part will play. Speech is a little slower, so a part is rather early than late."""
_QUICK_PIECE = 100
"""Characters of live text, which is tokenised word by word, that are not worth another thread."""


@dataclass
class Part:
    """One engine request. For live text, `tokens` grows as it comes, and `end` is None until it has ended."""

    handle: RequestHandle
    tokens: int
    end: Span | None
    taken: float = 0
    """Frames that the caller has read. Infinite once it has read them all."""

    @property
    def seconds_left(self) -> float:
        return max(self.tokens * FRAMES_PER_TOKEN - self.taken, 0) * FRAME_SECONDS


class Narration:
    """At most `parallel` parts are open. Live text has a reader of its own, so audio flows while it waits."""

    def __init__(
        self,
        text: str | LiveText,
        script: SpeechScript,
        client: Client,
        caller: Caller,
        parallel: int,
        start: int,
    ) -> None:
        """Parts of a whole text that end by the character `start` are left out."""
        self._start = start
        self._script, self._client, self._caller, self._parallel = script, client, caller, parallel
        self._parts: deque[Part] = deque()
        """From the one that is being heard."""
        self._recent: deque[Part] = deque(maxlen=parallel)
        self._unfinished: Part | None = None
        self._tokens, self._ended_parts = script.live_tokenizer(), 0
        self._error: BaseException | None = None
        """Why the rest of the live text will not come."""
        self._reader: Caller | None = None
        if isinstance(text, str):
            self._spans = whole_parts(text)
            self._pool: Pool | None = "outputs" if len(text) > LONGEST or may_divide_words(text) else None
        else:
            self._worker_end = client.watch(caller)
            self._start_reader(text)

    async def next_part(self) -> Part:
        """For a text that has one more."""
        if self._reader is None:
            await self._caller.offload(self._pool, self._submit, self._spans)
        while not self._parts:
            await self._wait_for_text()
        return self._parts[0]

    async def next_output(self, part: Part) -> Output:
        while (output := part.handle.poll()) is None:
            if self._error and part.end is None:
                raise self._error
            self._caller.check()
            await self._caller.wait()
        assert isinstance(output, Output)
        part.taken += math.inf if output.finish_reason else len(output.ids)
        return output

    async def leave(self, part: Part) -> Span:
        """For a part that has been heard. A bound may have ended its speech before its text has all come."""
        part.handle.close()
        while part.end is None:
            await self._wait_for_text()
        self._parts.popleft()
        if self._reader:
            self._reader.ring()
        return part.end

    async def _wait_for_text(self) -> None:
        self._caller.check()
        self._worker_end.poll()
        if self._error:
            raise self._error
        await self._caller.wait()

    def _start_reader(self, text: LiveText) -> None:
        """A source that is not async may block for any time, so it cannot share a pool's thread."""
        reader = self._reader = LoopCaller() if text.is_async else ThreadCaller()
        if reader.loop:
            task = asyncio.ensure_future(self._read(text, reader))
            self._caller.hold(partial(call_on, reader.loop, task.cancel))
        else:
            reading = self._read(text, reader)
            threading.Thread(target=complete, args=(reading,), name="omnihal live text", daemon=True).start()
        self._caller.hold(reader.cancel)

    async def _read(self, text: LiveText, reader: Caller) -> None:
        splitter, recent = Splitter(), ""
        try:
            while (piece := await text.next()) is not None:
                recent = recent[-_QUICK_PIECE:] + piece  # A divided word may end in a later piece.
                is_slow = len(piece) > _QUICK_PIECE or may_divide_words(recent)
                await self._take(splitter.add(piece), reader, "outputs" if is_slow else None)
            await self._take(splitter.finish(), reader, "outputs" if may_divide_words(recent) else None)
            if not self._ended_parts:
                raise InvalidRequest("the text is empty")
        except BaseException as error:
            if reader.cancelled:
                return  # Nobody reads the error, and its traceback would keep the source alive.
            self._error = error
            if self._unfinished:
                self._unfinished.handle.close()
            self._caller.ring()

    async def _take(self, spans: Iterator[Span], reader: Caller, pool: Pool | None) -> None:
        reader.check()
        await reader.pause()
        while not await reader.offload(pool, self._submit, spans):
            while len(self._parts) >= self._parallel:
                reader.check()
                await reader.wait()

    def _submit(self, spans: Iterator[Span]) -> bool:
        """True once the spans have run out. False if it stopped because enough parts are open."""
        for span in spans:
            if span.characters <= self._start:
                self._ended_parts += 1
                continue
            self._add(span)
            if span.ends_part and not span.ends_text and len(self._parts) >= self._parallel:
                return False
        return True

    def _add(self, span: Span) -> None:
        """Submits a part as soon as it has a prompt, and feeds it the rest of its text later.

        A part is due when the parts before it will have played, so it goes ahead of other requests only as
        its listener is about to run dry.
        """
        script, part = self._script, self._unfinished
        self._tokens.add(span.text, span.ends_part)
        ids, end = self._tokens.ids, span if span.ends_part else None
        alone = span.ends_text and not self._ended_parts
        if part is None:
            if request := script.request(ids, alone) if end else script.live_request(ids):
                if self._recent:
                    playing = request.streamed and any(each.taken for each in self._recent)
                    slack = sum(each.seconds_left for each in self._recent) + (
                        0 if playing else request.slack
                    )
                    request = replace(request, slack=slack)
                self._unfinished = Part(self._client.submit(request, self._caller), len(ids), end)
                self._recent.append(self._unfinished)
                self._parts.append(self._unfinished)
        elif end or len(ids) > part.tokens:
            streamed_text = script.more_streamed_text(ids, part.tokens, last=end is not None)
            part.tokens, part.end = len(ids), end
            most = script.most_frames(len(ids), alone) if end else None
            part.handle.feed(streamed_text, most, script.least_frames(len(ids)) if end else None)
        if self._reader and (end or part is not self._unfinished):
            self._caller.ring()
        if end:
            self._tokens, self._unfinished = script.live_tokenizer(), None
            self._ended_parts += 1
