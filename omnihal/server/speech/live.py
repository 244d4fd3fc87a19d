"""`WS /v1/audio/speech/stream`: text that is spoken while it is still arriving.

One task reads the socket, so that a hang-up is seen at once, and queues steps. Another takes them in order.
"""

import asyncio
import reprlib
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from fastapi import APIRouter, WebSocket

from omnihal.runtime import checks
from omnihal.server.budget import MIB
from omnihal.server.errors import ApiError, as_api_error
from omnihal.server.gate import request_id
from omnihal.server.server import Served
from omnihal.server.service import Service
from omnihal.server.speech.fields import OTHER_NAMES, SpeechFields
from omnihal.server.speech.live_voice import CONFIG, LiveVoice, Pieces
from omnihal.server.speech.sockets import Socket, accepted, parse
from omnihal.server.speech.synthesis import MAX_STREAMED_CHARACTERS

MAX_MESSAGE_CHARACTERS = 131_072
MAX_WAITING_STEPS = 1024
MAX_WAITING_SIZE = 40 * MIB

router = APIRouter()


@dataclass
class _Step:
    take: Callable[[], Awaitable[None]]
    size: int = 0
    """The characters of text or settings that it holds while it waits."""


@dataclass(frozen=True)
class _Text:
    """The utterance that is still arriving, and the step that speaks it."""

    pieces: Pieces
    step: _Step


@router.websocket("/v1/audio/speech/stream")
async def live(websocket: WebSocket, server: Served) -> None:
    service = server.find("speech")
    async with accepted(websocket, server, service) as socket:
        await _Session(socket, LiveVoice(socket, server, request_id(websocket)), service).run()


class _Session:
    """Reads the socket's messages, and queues a step for `LiveVoice` for each."""

    def __init__(self, socket: Socket, voice: LiveVoice, service: Service) -> None:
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
                share = self._socket.share
                share.resize(min(self._waiting_size() + self._voice.clip_size, share.size))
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
        try:
            self._make_room(len(message))
        except ApiError as error:
            self._close(error)
            return
        self._active = self._active if self._text else monotonic()
        try:
            await self._handle(message)
        except Exception as error:
            await self._voice.report(as_api_error(error))

    def _make_room(self, size: int) -> None:
        size += self._waiting_size()
        if len(self._steps) >= MAX_WAITING_STEPS or size > MAX_WAITING_SIZE:
            most = f"{MAX_WAITING_STEPS} texts and commands, or {MAX_WAITING_SIZE // MIB} MiB,"
            raise ApiError(429, f"{most} wait on this socket; send as it is spoken", code="queue_full")
        self._socket.share.resize(size + self._voice.clip_size)

    def _waiting_size(self) -> int:
        return sum(step.size for step in self._steps)

    async def _handle(self, raw: str | bytes) -> None:
        message = await parse(raw)
        kind = message["type"]
        if kind != CONFIG:
            _check_command(message, len(raw))
        if kind == "input.text":
            self._add(checks.text("text", message.get("text")))
        elif kind in ("input.commit", "input.done"):
            self._end_text()
            self._queue(partial(self._voice.acknowledge, done=kind == "input.done"))
        elif kind == "session.close":
            self._close(None)
        elif kind == CONFIG:
            if self._text:
                raise ApiError(400, f"{CONFIG} cannot change a text under way; send input.done first")
            self._queue(partial(self._voice.configure, raw), len(raw))  # Parsed, it may be far larger.
        else:
            known = f"{CONFIG}, input.text, input.commit, input.done, session.close"
            raise ApiError(400, f"unknown type {reprlib.repr(kind)}; choose from: {known}", param="type")

    def _add(self, piece: str) -> None:
        if piece.strip():
            self._active = monotonic()
            if self._text is None:
                pieces: Pieces = asyncio.Queue()
                self._text = _Text(pieces, self._queue(partial(self._voice.speak, pieces)))
        if self._text and piece:
            if self._text.step.size + len(piece) > MAX_STREAMED_CHARACTERS:
                refusal = f"a text may have {MAX_STREAMED_CHARACTERS} characters; send input.commit first"
                raise ApiError(413, refusal, param="text", code="too_large")
            self._text.step.size += len(piece)
            self._text.pieces.put_nowait(piece)

    def _end_text(self) -> None:
        if self._text:
            self._text.pieces.put_nowait(None)
            self._text = None

    def _close(self, error: ApiError | None) -> None:
        """Queues the close, so the text that the client has already sent is spoken first."""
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


def _check_command(message: dict[str, Any], size: int) -> None:
    if size > MAX_MESSAGE_CHARACTERS:
        refusal = f"the message is over {MAX_MESSAGE_CHARACTERS} characters; send the text in pieces"
        raise ApiError(413, refusal, code="too_large")
    for name in (*SpeechFields.model_fields, *OTHER_NAMES):
        if message.get(name) is not None:
            raise ApiError(400, f"{name} holds for a whole text; send it in {CONFIG}", param=name)
