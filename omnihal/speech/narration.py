"""Submits the parts of a text a few ahead of their listener, and gives them back in order."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue

from omnihal.models.qwen3_tts.live_tokens import LiveTokens
from omnihal.models.qwen3_tts.script import Script
from omnihal.runtime.cancellation import Cancellation
from omnihal.runtime.client import Client
from omnihal.runtime.errors import Cancelled, EngineError, InvalidRequest
from omnihal.runtime.messages import Output
from omnihal.runtime.ticket import Ticket
from omnihal.speech.parts import Span, spans, whole_parts

POLL_SECONDS = 0.1
"""How often a listener who waits for live text looks whether the model is still there."""


@dataclass
class Part:
    """A live part's figures grow as its text comes."""

    ticket: Ticket
    tokens: int
    end: Span | None
    error: BaseException | None = None
    """Why the rest of its text will not come. Its ticket is then closed."""

    def outputs(self) -> Iterator[Output]:
        with closing(self.ticket):
            try:
                yield from self.ticket.outputs()
            except Cancelled:
                if self.error is None:
                    raise
            else:
                return
        raise self.error


@dataclass(frozen=True)
class Narration:
    script: Script
    client: Client
    parallel: int
    stop: Cancellation
    """Ends every part, and the reading of live text."""

    def of_text(self, text: str) -> Iterator[Part]:
        ahead: deque[Part] = deque()
        for part in self.submit(whole_parts(text), together=self.parallel):
            ahead.append(part)
            if len(ahead) == self.parallel:
                yield ahead.popleft()
        while ahead:
            yield ahead.popleft()

    def of_pieces(self, pieces: Iterable[str]) -> Iterator[Part]:
        """Reads on a thread of its own, so that audio flows while the pieces' source waits."""
        reader = _Reader(self)
        threading.Thread(target=reader.read, args=(pieces,), name="omnihal live text", daemon=True).start()
        while True:
            try:
                part = reader.parts.get(timeout=POLL_SECONDS)
            except Empty:
                self.stop.check()
                if error := self.client.stopped:
                    raise EngineError(str(error)) from None
                continue
            if part is None:
                return
            if isinstance(part, BaseException):
                raise part
            yield part
            reader.make_room()

    def submit(self, text: Iterable[Span], together: int) -> Iterator[Part]:
        """Gives each part as soon as it has a prompt. The rest of its text is fed to it later.

        The first `together` parts queue as newcomers. The others continue a stream that is playing.
        """
        script, ended = self.script, 0
        tokens, part = LiveTokens(script.layout.encode), None
        for span in text:
            tokens.add(span.text, span.ends_part)
            ids, end, alone = tokens.ids, span if span.ends_part else None, span.ends_text and not ended
            if part is None:
                if request := script.request(ids, alone) if end else script.live_request(ids):
                    request = replace(request, continues=request.streamed and ended >= together)
                    part = Part(self.client.submit(request, self.stop), len(ids), end)
                    yield part
            elif end or len(ids) > part.tokens:
                cues = script.more_cues(ids, part.tokens, last=end is not None)
                part.tokens, part.end = len(ids), end
                part.ticket.feed(cues, script.frame_limit(len(ids), alone) if end else None)
            if end:
                tokens, part, ended = LiveTokens(script.layout.encode), None, ended + 1
        if not ended:
            raise InvalidRequest("the text is empty")


class _Reader:
    """Takes live text from its source, only as far ahead as the listener makes room."""

    def __init__(self, narration: Narration) -> None:
        self._narration, self._stop = narration, narration.stop
        self.parts: SimpleQueue[Part | BaseException | None] = SimpleQueue()
        self._room: SimpleQueue[None] = SimpleQueue()  # A semaphore that a finaliser may release.
        for _ in range(narration.parallel - 1):
            self.make_room()
        self._stop.watch(self.make_room)

    def make_room(self) -> None:
        self._room.put(None)

    def read(self, pieces: Iterable[str]) -> None:
        part = None
        try:
            text = self._paced(spans(self._until_stopped(pieces)))
            for part in self._narration.submit(text, together=1):
                self.parts.put(part)
            self.parts.put(None)
        except BaseException as error:
            if self._stop.cancelled:
                return  # Nobody will hear of it, and its traceback would keep the source running.
            self.parts.put(error)
            if part and part.end is None:
                part.error = error
                part.ticket.close()

    def _until_stopped(self, pieces: Iterable[str]) -> Iterator[str]:
        for piece in pieces:
            self._stop.check()
            yield piece

    def _paced(self, text: Iterable[Span]) -> Iterator[Span]:
        for span in text:
            yield span
            if span.ends_part and not span.ends_text:
                self._room.get()
                self._stop.check()
