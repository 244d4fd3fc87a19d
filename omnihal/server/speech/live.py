"""`WS /v1/audio/speech/stream`: text that is spoken while it is still arriving.

One task reads the socket, so that a hang-up is seen at once, and queues steps. Another takes them in order.
"""

import asyncio
import reprlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import Any, Literal

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from omnihal.runtime import checks
from omnihal.server.bodies import MIB
from omnihal.server.errors import ApiError, as_api_error
from omnihal.server.gate import request_id
from omnihal.server.job import Run
from omnihal.server.service import Served, Service
from omnihal.server.speech import synthesis
from omnihal.server.speech.fields import SpeechFields
from omnihal.server.speech.sockets import Socket, parse
from omnihal.server.speech.synthesis import MAX_STREAMED_CHARACTERS, Allowance, Outcome
from omnihal.server.speech.translation import Call

MAX_MESSAGE_CHARACTERS = 131_072
MAX_WAITING_STEPS = 1024
MAX_WAITING_SIZE = 40 * MIB
_CONFIG = "session.config"

router = APIRouter()


class _Config(SpeechFields):
    stream_audio: bool | None = None
    split_granularity: Literal["none", "sentence", "clause"] = "none"

    @property
    def streams(self) -> bool:
        """To ask for a split is to ask for audio before the text's end."""
        return (
            self.stream_audio is not False
            or self.split_granularity != "none"
            or self.response_format == "pcm"
        )


@dataclass
class _Step:
    take: Callable[[], Awaitable[None]]
    size: int = 0
    """Of what it holds, in characters."""


@dataclass
class _Text:
    """One utterance, from its first word to a flush."""

    step: _Step = field(init=False)
    pieces: SimpleQueue[str | None] = field(default_factory=SimpleQueue)

    def add(self, piece: str) -> None:
        self.step.size += len(piece)
        self.pieces.put(piece)

    def end(self) -> None:
        self.pieces.put(None)


@router.websocket("/v1/audio/speech/stream")
async def live(websocket: WebSocket, service: Served) -> None:
    service.check_kind("speech")
    service.check_ready()
    socket = Socket(websocket, service)
    await socket.accept()
    with suppress(WebSocketDisconnect):
        await _Session(socket, _Voice(socket, service, request_id(websocket)), service).run()


class _Session:
    """The reading side."""

    def __init__(self, socket: Socket, voice: "_Voice", service: Service) -> None:
        self._socket, self._voice, self._options = socket, voice, service.options
        self._steps: deque[_Step] = deque()
        self._queued = asyncio.Event()
        self._text: _Text | None = None
        self._closing = False
        self._active = monotonic()

    async def run(self) -> None:
        tasks = [asyncio.ensure_future(side) for side in (self._read(), self._take_steps())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        done.pop().result()

    async def _take_steps(self) -> None:
        while self._steps or not self._closing:
            if self._steps:
                await self._steps[0].take()
                self._steps.popleft()
                self._active = self._active if self._text else monotonic()
            else:
                await self._queued.wait()
                self._queued.clear()

    async def _read(self) -> None:
        while True:
            # An unfinished text holds a place in the engine's batch, so it is given less time.
            limit = self._options.body_seconds if self._text else self._options.stall_seconds
            if (left := self._active + limit - monotonic()) <= 0:
                if self._text or not self._steps:
                    self._close(ApiError(408, f"no text came for {limit:g} s", code="idle"))
                self._active = monotonic()
            elif (message := await self._socket.receive(left)) is not None and not self._closing:
                await self._accept(message)

    async def _accept(self, message: str | bytes) -> None:
        size = len(message) + sum(step.size for step in self._steps)
        if len(self._steps) >= MAX_WAITING_STEPS or size > MAX_WAITING_SIZE:
            self._close(
                ApiError(429, "too much waits on this socket; send as it is spoken", code="queue_full")
            )
            return
        self._active = self._active if self._text else monotonic()
        try:
            self._handle(await parse(message), len(message))
        except Exception as error:
            await self._voice.report(as_api_error(error))

    def _handle(self, message: dict[str, Any], size: int) -> None:
        kind = message["type"]
        if kind != _CONFIG and size > MAX_MESSAGE_CHARACTERS:
            refusal = f"the message is over {MAX_MESSAGE_CHARACTERS} characters; send the text in pieces"
            raise ApiError(413, refusal, code="too_large")
        if kind == "input.text":
            self._add(checks.text("text", message.get("text")))
        elif kind in ("input.commit", "input.done"):
            self._end_text()
            self._queue(partial(self._voice.acknowledge, done=kind == "input.done"))
        elif kind == "session.close":
            self._close(None)
        elif kind == _CONFIG:
            if self._text:
                raise ApiError(400, f"{_CONFIG} cannot change a text under way; send input.done first")
            self._queue(partial(self._voice.configure, message), size)
        else:
            known = f"{_CONFIG}, input.text, input.commit, input.done, session.close"
            raise ApiError(400, f"unknown type {reprlib.repr(kind)}; choose from: {known}", param="type")

    def _add(self, piece: str) -> None:
        if piece.strip():
            self._active = monotonic()
            if self._text is None:
                self._text = _Text()
                self._text.step = self._queue(partial(self._voice.speak, self._text))
        if self._text and piece:
            if self._text.step.size + len(piece) > MAX_STREAMED_CHARACTERS:
                refusal = f"a text may have {MAX_STREAMED_CHARACTERS} characters; send input.commit first"
                raise ApiError(413, refusal, param="text", code="too_large")
            self._text.add(piece)

    def _end_text(self) -> None:
        if self._text:
            self._text.end()
            self._text = None

    def _close(self, error: ApiError | None) -> None:
        """What has been sent is spoken first."""
        self._end_text()
        if not self._closing:
            self._closing = True
            if error:
                self._queue(partial(self._voice.report, error))
            self._queue(partial(self._socket.close, 1008 if error else 1000))

    def _queue(self, take: Callable[[], Awaitable[None]], size: int = 0) -> _Step:
        self._steps.append(step := _Step(take, size))
        self._queued.set()
        return step


class _Voice:
    """The speaking side. Other servers speak each sentence apart, and their messages count sentences."""

    def __init__(self, socket: Socket, service: Service, id: str) -> None:
        self._socket, self._service, self._id = socket, service, id
        self._call: Call | None = None
        self._streams = True
        self._utterance = self._segment = self._sentence = self._acknowledged = 0

    async def report(self, error: ApiError) -> None:
        await self._socket.send({"type": "error", "message": error.detail, "error": error.body()})

    async def configure(self, message: dict[str, Any]) -> None:
        self._call = None  # A text must not be spoken in the voice that its sender has tried to leave.
        try:
            nested = message.get("session")
            config = _Config.model_validate(message | nested if isinstance(nested, dict) else message)
            call = await synthesis.check_session(config, self._service)
        except Exception as error:
            await self.report(as_api_error(error))
            return
        self._call, self._streams = call, config.streams
        about = {"response_format": call.format.name, "stream_audio": config.streams}
        await self._send("session.configured", about | {"split_granularity": config.split_granularity})

    async def speak(self, text: _Text) -> None:
        if (call := self._call) is None:
            await self.report(ApiError(400, f"send a valid {_CONFIG} before the text"))
            return
        outcome, failure, size = Outcome(), None, 0
        place = {"utterance_index": self._utterance, "sentence_index": self._sentence}
        self._sentence += 1
        about = {"format": call.format.name, "sample_rate": call.sample_rate, "sentence_text": ""}
        await self._send("audio.start", place | about)
        try:
            call = replace(call, speaker=self._service.speaker)  # The worker may have been started again.
            with self._service.start(partial(self._audio, text, call, outcome)) as job:
                async for piece in job:
                    size += len(piece)
                    await self._socket.send(piece)
        except ApiError as error:
            failure = error
            await self.report(error)
        finally:
            text.end()  # Wakes the thread that reads it.
        ending = {"error": bool(failure), "finish_reason": "error" if failure else outcome.finish_reason}
        await self._send("audio.done", place | ending | {"total_bytes": size, "usage": outcome.usage()})

    async def acknowledge(self, done: bool) -> None:
        total = {"utterance_index": self._utterance, "total_sentences": self._sentence}
        if done:
            await self._send("session.done", total)
            self._utterance += 1
            self._segment = self._sentence = 0
        else:
            spoken = self._sentence - self._acknowledged
            await self._send(
                "input.committed", total | {"segment_index": self._segment, "segment_sentences": spoken}
            )
            self._segment += 1
        self._acknowledged = self._sentence

    def _audio(self, text: _Text, call: Call, outcome: Outcome, run: Run) -> Iterator[bytes]:
        pieces: Any = iter(text.pieces.get, None)
        if self._streams:
            yield from synthesis.streamed(pieces, call, run, outcome)
        else:
            yield synthesis.whole(pieces, call, run, outcome, Allowance())

    async def _send(self, kind: str, members: dict[str, Any]) -> None:
        await self._socket.send({"type": kind, "session_id": self._id, **members})
