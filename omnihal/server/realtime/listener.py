"""A session's ears: buffers the audio that comes in, cuts it into turns, and has them transcribed."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from fastapi import WebSocketDisconnect

from omnihal.models.protocols import as_transcriber
from omnihal.runtime.worker.caller import LoopCaller
from omnihal.runtime.worker.pools import offload
from omnihal.server.errors import ApiError
from omnihal.server.job import Job
from omnihal.server.realtime.history import Entry, Hearing, History
from omnihal.server.realtime.input_buffer import InputBuffer
from omnihal.server.realtime.input_events import Input
from omnihal.server.realtime.outbox import Outbox, new_id
from omnihal.server.realtime.turn_detector import MODEL_BYTES, Mark, TurnDetector
from omnihal.server.service import Service

MAX_TURN_SECONDS = 300
KEPT_SILENCE_SECONDS = 30
"""Of audio in which no speech was found, in case the client commits it."""
TURNS_AHEAD = 4
"""That may wait for their transcripts. With more, the socket is not read."""

_Origin = Literal["detected", "committed", "item"]


@dataclass(frozen=True)
class _Turn:
    entry: Entry
    previous_id: str | None
    size: int
    origin: _Origin


class Listener:
    def __init__(
        self,
        service: Service,
        outbox: Outbox,
        history: History,
        on_speech: Callable[[], Awaitable[None]],
        on_turn: Callable[[bool], Awaitable[None]],
    ) -> None:
        """`on_speech` is called as the user starts to speak.

        `on_turn` is called after each transcript, with whether it is of a detected turn that has words.
        """
        self.service, self.settings = service, Input()
        self._outbox, self._history, self._on_speech, self._on_turn = outbox, history, on_speech, on_turn
        self._buffer = InputBuffer(self.settings.format.rate)
        self._detector: TurnDetector | None = None
        self._speech_id: str | None = None
        self._early: Hearing | None = None
        """Begun at a pause, so that the transcript is there by the time the pause proves to end the turn."""
        self._turns: list[_Turn] = []
        self._reports: list[asyncio.Task[None]] = []

    @property
    def size(self) -> int:
        """The bytes that it holds."""
        waiting = sum(turn.size for turn in self._turns)
        return len(self._buffer) + waiting + MODEL_BYTES * bool(self._detector)

    @property
    def is_busy(self) -> bool:
        """The user is speaking, or a turn awaits its transcript."""
        return bool(self._speech_id or self._turns)

    def configure(self, service: Service, given: Input) -> None:
        settings = given.over(self.settings)
        if self._buffer.end_ms and settings.format.rate != self.settings.format.rate:
            message = "the rate cannot change once audio has been sent"
            raise ApiError(400, message, param="session.audio.input.format.rate")
        as_transcriber(service.plan.processor).transcription(
            settings.transcription.options(), service.ready.limits.max_context
        )
        self.service, self.settings, self._buffer.rate = service, settings, settings.format.rate
        if settings.turn_detection.type == "none" or not self._buffer.end_ms:
            self._detector = None
            self._forget_speech()

    async def append(self, pcm: bytes) -> None:
        buffer, detection = self._buffer, self.settings.turn_detection
        if detection.type == "none":
            self._check_length(len(buffer) + len(pcm))
            buffer.add(pcm)
            return
        if self._detector is None:
            buffer.read_new()
            self._detector = await offload("turns", TurnDetector, buffer.rate, buffer.end_ms)
        detect = partial(self._detector.add, detection.threshold, detection.silence_ms)
        second = 2 * buffer.rate
        for at in range(0, len(pcm), second):  # In pieces, so that a long recording holds up no other.
            buffer.add(pcm[at : at + second])
            for mark in await offload("turns", detect, buffer.read_new()):
                await self._follow(mark)
            if not self._speech_id:
                buffer.drop_until(buffer.end_ms - 1000 * KEPT_SILENCE_SECONDS)
            elif buffer.seconds(len(buffer)) >= MAX_TURN_SECONDS:
                self._detector.end_turn()
                await self._follow(Mark("stopped", buffer.end_ms))

    async def commit(self) -> None:
        if len(self._buffer) < 2:
            message = "the input audio buffer is empty; append some audio first"
            raise ApiError(400, message, code="input_audio_buffer_commit_empty")
        id = self._speech_id
        self._forget_speech()
        await self._commit(id, None)

    async def clear(self) -> None:
        self._forget_speech()
        self._buffer.drop_until(None)
        await self._outbox.send("input_audio_buffer.cleared")

    async def take(self, entry: Entry, pcm: bytes) -> None:
        """A whole turn, which came as an item."""
        self._check_length(len(pcm))
        entry.hearing = self._hear(pcm)
        await self._add(_Turn(entry, self._history.last_id, len(pcm), "item"))

    def close(self) -> None:
        self._forget_speech()
        for task in (*self._reports, *(turn.entry.hearing for turn in self._turns)):
            if task:
                task.cancel()

    async def _follow(self, mark: Mark) -> None:
        if mark.kind == "started":
            self._speech_id = new_id("item")
            self._buffer.drop_until(mark.ms - self.settings.turn_detection.prefix_padding_ms)
            start = {"audio_start_ms": self._buffer.start_ms, "item_id": self._speech_id}
            await self._outbox.send("input_audio_buffer.speech_started", **start)
            await self._on_speech()
        elif mark.kind == "paused":
            self._early = self._hear(self._buffer.until(mark.ms))
        elif mark.kind == "resumed":
            self._cancel_early()
        else:
            end = {"audio_end_ms": mark.ms, "item_id": self._speech_id}
            await self._outbox.send("input_audio_buffer.speech_stopped", **end)
            await self._commit(self._speech_id, mark.ms)

    async def _commit(self, id: str | None, detected_end_ms: int | None) -> None:
        pcm = self._buffer.until(detected_end_ms)
        self._buffer.drop_until(detected_end_ms)
        entry = Entry(id or new_id("item"), "user", "input_audio", hearing=self._early or self._hear(pcm))
        self._early = self._speech_id = None
        origin: _Origin = "committed" if detected_end_ms is None else "detected"
        await self._add(_Turn(entry, self._history.last_id, len(pcm), origin))

    async def _add(self, turn: _Turn) -> None:
        self._turns.append(turn)
        self._history.add(turn.entry)
        previous = {"previous_item_id": turn.previous_id}
        if turn.origin != "item":
            await self._outbox.send("input_audio_buffer.committed", **previous, item_id=turn.entry.id)
        await self._outbox.send("conversation.item.added", **previous, item=turn.entry.resource())
        earlier = self._reports = [task for task in self._reports if not task.done()]
        self._reports = [*earlier, asyncio.create_task(self._report(turn, earlier))]
        if len(earlier) >= TURNS_AHEAD:
            await asyncio.wait(earlier[:1])

    async def _report(self, turn: _Turn, earlier: list[asyncio.Task[None]]) -> None:
        """In the order of the turns, whichever is transcribed first."""
        if earlier:
            await asyncio.wait(earlier)
        entry, send = turn.entry, self._outbox.send
        failure, entry.hearing = await entry.heard(), None
        self._history.trim()
        kind, place = "conversation.item.input_audio_transcription", {"item_id": entry.id, "content_index": 0}
        with suppress(WebSocketDisconnect):
            if failure:
                await send(f"{kind}.failed", **place, error=failure.body())
            else:
                if entry.text:
                    await send(f"{kind}.delta", **place, delta=entry.text)
                usage = {"type": "duration", "seconds": self._buffer.seconds(turn.size)}
                await send(f"{kind}.completed", **place, transcript=entry.text, usage=usage)
            await send("conversation.item.done", previous_item_id=turn.previous_id, item=entry.resource())
            self._turns.remove(turn)
            await self._on_turn(turn.origin == "detected" and bool(entry.text))

    def _hear(self, pcm: bytes) -> Hearing:
        service, options = self.service, self.settings.transcription.options()
        audio = np.frombuffer(pcm, "<i2", len(pcm) // 2), self.settings.format.rate

        async def hear() -> str | ApiError:
            async def work(job: Job) -> str:
                text = (await transcriber.transcribe(audio, options, LoopCaller())).text
                job.output()
                return text.strip()

            try:
                transcriber = service.transcriber
                return await service.run(work)
            except ApiError as error:
                return error

        return asyncio.create_task(hear())

    def _forget_speech(self) -> None:
        if self._detector:
            self._detector.end_turn()
        self._speech_id = None
        self._cancel_early()

    def _cancel_early(self) -> None:
        if self._early:
            self._early.cancel()
        self._early = None

    def _check_length(self, size: int) -> None:
        if self._buffer.seconds(size) > MAX_TURN_SECONDS:
            message = f"a turn has at most {MAX_TURN_SECONDS} s of audio; commit or clear what came before"
            raise ApiError(413, message, param="audio", code="too_large")
