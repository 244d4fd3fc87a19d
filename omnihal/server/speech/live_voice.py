"""The speaking side of `WS /v1/audio/speech/stream`. `live` calls it, one step at a time."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, Literal

from omnihal.server.errors import ApiError, as_api_error
from omnihal.server.job import Job
from omnihal.server.responses import Allowance
from omnihal.server.server import Server
from omnihal.server.speech import synthesis
from omnihal.server.speech.fields import SpeechFields
from omnihal.server.speech.names import OPENAI_MODELS
from omnihal.server.speech.sockets import Socket, parse
from omnihal.server.speech.synthesis import Outcome
from omnihal.server.speech.translation import Call

CONFIG = "session.config"

Pieces = asyncio.Queue[str | None]
"""One utterance, from its first word to a flush. None ends it."""


class _Config(SpeechFields):
    stream_audio: bool | None = None
    split_granularity: Literal["none", "sentence", "clause"] = "none"

    @property
    def streams(self) -> bool:
        """A client that sets `split_granularity` expects audio before its text ends."""
        return (
            self.stream_audio is not False
            or self.split_granularity != "none"
            or self.response_format == "pcm"
        )


class LiveVoice:
    """Speaks a socket's texts. Its messages count each text as one sentence, in the other servers' fields."""

    def __init__(self, socket: Socket, server: Server, id: str) -> None:
        self._socket, self._server, self._id = socket, server, id
        self._service = server.find("speech")
        self._call: Call | None = None
        self._streams = True
        self._utterance = self._segment = self._sentence = self._acknowledged = 0

    @property
    def clip_size(self) -> int:
        return _clip_size(self._call) if self._call else 0

    async def report(self, error: ApiError) -> None:
        await self._socket.send({"type": "error", "message": error.detail, "error": error.body()})

    async def configure(self, raw: str | bytes) -> None:
        self._call = None  # If these settings are refused, later text must not be spoken with the old ones.
        try:
            message = await parse(raw)
            nested = message.get("session")
            config = _Config.model_validate(message | nested if isinstance(nested, dict) else message)
            self._service = self._server.find("speech", config.model, OPENAI_MODELS)
            call = await synthesis.check_session(config, self._service)
            self._socket.share.add(max(_clip_size(call) - len(raw), 0))  # It may have been fetched.
        except Exception as error:
            await self.report(as_api_error(error))
            return
        self._call, self._streams = call, config.streams
        about = {"response_format": call.format.name, "stream_audio": config.streams}
        await self._send("session.configured", about | {"split_granularity": config.split_granularity})

    async def speak(self, pieces: Pieces) -> None:
        if (call := self._call) is None:
            await self.report(ApiError(400, f"send a valid {CONFIG} before the text"))
            return
        outcome, failure, size = Outcome(), None, 0
        place = {"utterance_index": self._utterance, "sentence_index": self._sentence}
        self._sentence += 1
        about = {"format": call.format.name, "sample_rate": call.sample_rate, "sentence_text": ""}
        await self._send("audio.start", place | about)

        async def work(job: Job) -> None:
            async def write(piece: bytes) -> None:
                nonlocal size
                await job.send(self._socket.send(piece))
                size += len(piece)

            text = _arriving(pieces, job)
            if self._streams:
                await synthesis.stream(text, current, job, outcome, write)
            else:
                await write(await synthesis.whole(text, current, job, outcome, Allowance("text")))

        try:
            current = replace(call, speaker=self._service.speaker)  # The worker may have been started again.
            await self._service.run(work)
        except ApiError as error:
            failure = error
            await self.report(error)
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

    async def _send(self, kind: str, members: dict[str, Any]) -> None:
        await self._socket.send({"type": kind, "session_id": self._id, **members})


async def _arriving(pieces: Pieces, job: Job) -> AsyncIterator[str]:
    while True:
        job.awaits_input = pieces.empty()
        piece = await pieces.get()
        job.awaits_input = False
        if piece is None:
            return
        yield piece


def _clip_size(call: Call) -> int:
    return len(call.options.get("ref_audio") or b"")
