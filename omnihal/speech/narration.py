"""Submits the parts of a text a few ahead of their listener, and gives them back in order."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from omnihal.models.qwen3_tts.live_tokens import LiveTokens
from omnihal.models.qwen3_tts.script import Script
from omnihal.runtime import checks
from omnihal.runtime.cancellation import Cancellation
from omnihal.runtime.client import Client
from omnihal.runtime.errors import EngineError, InvalidRequest
from omnihal.runtime.ticket import Ticket
from omnihal.speech.parts import Span, spans
from omnihal.text.results import TextChunk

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


def whole_parts(text: str) -> Iterator[tuple[str, Span]]:
    pieces = []
    for span in spans([text]):
        pieces.append(span.text)
        if span.ends_part:
            yield "".join(pieces), span
            pieces = []


@dataclass(frozen=True)
class Narration:
    script: Script
    client: Client
    parallel: int
    stop: Cancellation
    """Ends every part, and the reading of live text."""

    def of_text(self, text: str) -> Iterator[Part]:
        ahead: deque[Part] = deque()
        for index, (words, end) in enumerate(whole_parts(text)):
            tokens = self.script.layout.encode(words)
            request = self.script.request(tokens, alone=index == 0 and end.ends_text)
            ahead.append(Part(self.client.submit(request, self.stop), len(tokens), end))
            if len(ahead) == self.parallel:
                yield ahead.popleft()
        while ahead:
            yield ahead.popleft()

    def of_pieces(self, pieces: Iterable[object]) -> Iterator[Part]:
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


class _Reader:
    def __init__(self, narration: Narration) -> None:
        self._narration, self._script, self._stop = narration, narration.script, narration.stop
        self.parts: SimpleQueue[Part | BaseException | None] = SimpleQueue()
        self._room: SimpleQueue[None] = SimpleQueue()  # A semaphore that a finaliser may release.
        self._open: Part | None = None
        self._ended = 0
        for _ in range(narration.parallel):
            self.make_room()
        self._stop.watch(self.make_room)

    def make_room(self) -> None:
        self._room.put(None)

    def read(self, pieces: Iterable[object]) -> None:
        try:
            tokens = LiveTokens(self._script.layout.encode)
            for span in spans(self._texts(pieces)):
                tokens.add(span.text, span.ends_part)
                self._send(tokens.ids, span if span.ends_part else None)
                if span.ends_part:
                    tokens, self._open = LiveTokens(self._script.layout.encode), None
                    self._ended += 1
            if not self._ended:
                raise InvalidRequest("the text is empty")
            self.parts.put(None)
        except BaseException as error:
            if self._stop.cancelled:
                return  # Nobody will hear of it, and its traceback would keep the source running.
            self.parts.put(error)
            if self._open:
                self._open.error = error
                self._open.ticket.close()

    def _texts(self, pieces: Iterable[object]) -> Iterator[str]:
        for piece in pieces:
            self._stop.check()
            yield checks.text("a piece of the text", piece.text if isinstance(piece, TextChunk) else piece)

    def _send(self, tokens: list[int], end: Span | None) -> None:
        script, part = self._script, self._open
        alone = end is not None and end.ends_text and not self._ended
        if part is None:
            if request := script.request(tokens, alone) if end else script.live_request(tokens):
                self._room.get()
                self._open = Part(self._narration.client.submit(request, self._stop), len(tokens), end)
                self.parts.put(self._open)
        elif end or len(tokens) > part.tokens:
            cues = script.more_cues(tokens, part.tokens, last=end is not None)
            part.tokens, part.end = len(tokens), end
            part.ticket.feed(cues, script.frame_limit(len(tokens), alone) if end else None)
