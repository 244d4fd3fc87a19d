"""One response, from `response.created` to `response.done`."""

import asyncio
import base64
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal

from omnihal.server.errors import HUNG_UP, ApiError, as_api_error
from omnihal.server.job import Job
from omnihal.server.realtime.config import Config
from omnihal.server.realtime.history import Entry, History, Part, Voiced
from omnihal.server.realtime.outbox import Outbox, new_id
from omnihal.server.service import Service
from omnihal.server.speech import synthesis
from omnihal.server.speech.fields import SpeechFields
from omnihal.server.speech.synthesis import Outcome
from omnihal.server.speech.translation import clip_loader, translate

Interruption = Literal["client_cancelled", "turn_detected"]


@dataclass(frozen=True)
class Asked:
    """What a response was asked for, and where its events and items go."""

    config: Config
    metadata: dict[str, Any] | None
    conversation_id: str | None
    """None for a response that is outside the conversation."""
    cause: str | None
    speaker: Service
    outbox: Outbox
    history: History


class Response(ABC):
    size: int
    """The characters that it was made from."""

    def __init__(self, asked: Asked) -> None:
        self.id, self.asked, self._send = new_id("resp"), asked, asked.outbox.send
        self.voiced, self._speech = Voiced(), Outcome()
        part: Part = "output_audio" if asked.config.speaks else "output_text"
        self.message = Entry(new_id("item"), "assistant", part, status="in_progress")
        self.message.voiced = self.voiced if asked.config.speaks else None
        self._output: dict[Entry, str | None] = {}
        """Its items, each with the id of the one before it."""
        self._words = "response.output_audio_transcript" if asked.config.speaks else "response.output_text"
        self._first_audio_at: float | None = None

    @abstractmethod
    async def _make(self) -> None: ...

    @abstractmethod
    def _usage(self) -> tuple[int, int, int]:
        """Tokens of text: those read, those of them that were cached, and those written."""

    @property
    def is_blank(self) -> bool:
        """Once it is done: it has made no call, and none of its words were heard."""
        return not any(entry.text for entry in self._output)

    @property
    def _was_cut_off(self) -> bool:
        return self._speech.finish_reason == "length"

    async def open(self) -> None:
        await self._send("response.created", response=self._resource("in_progress", None) | {"usage": None})

    async def run(self, turns: asyncio.Semaphore) -> ApiError | None:
        """Returns why it failed, if it did."""
        try:
            async with turns:
                await self._make()
        except Exception as raised:
            error = as_api_error(raised)
            return None if error.status_code == HUNG_UP else error  # The session's reader sees a hang-up too.
        return None

    async def close(self, interruption: Interruption | None, failure: ApiError | None) -> None:
        status, details = self._ending(interruption, failure)
        if failure:
            await self.asked.outbox.report(failure, self.asked.cause)
        if self.message in self._output:
            self.message.status = "completed" if status == "completed" else "incomplete"
            self.message.text = self._said(status)
            await self._close_message()
        await self._send("response.done", response=self._resource(status, details))

    def _said(self, status: str) -> str:
        """An interrupted listener has heard no more than has had time to play."""
        if status == "completed" or not self.asked.config.speaks:
            return self.voiced.text
        played = monotonic() - self._first_audio_at if self._first_audio_at else 0
        return self.voiced.heard_in(played if status == "cancelled" else self.voiced.seconds)

    async def _add_item(self, entry: Entry) -> None:
        previous = self._output[entry] = self.asked.history.last_id
        if self.asked.conversation_id:
            self.asked.history.add(entry)
        await self._send("response.output_item.added", **self._of_item(entry), item=entry.resource())
        if self.asked.conversation_id:
            await self._send("conversation.item.added", previous_item_id=previous, item=entry.resource())

    async def _finish_item(self, entry: Entry) -> None:
        await self._send("response.output_item.done", **self._of_item(entry), item=entry.resource())
        if self.asked.conversation_id:
            await self._send(
                "conversation.item.done", previous_item_id=self._output[entry], item=entry.resource()
            )

    async def _open_message(self) -> None:
        await self._add_item(self.message)
        await self._send("response.content_part.added", **self._place, part=self._part())

    async def _close_message(self) -> None:
        if self.asked.config.speaks:
            await self._send("response.output_audio.done", **self._place)
        part = self._part()
        await self._send(
            f"{self._words}.done", **self._place, **{k: v for k, v in part.items() if k != "type"}
        )
        await self._send("response.content_part.done", **self._place, part=part)
        await self._finish_item(self.message)

    async def _speak(self, text: str | AsyncIterable[str], fields: SpeechFields) -> None:
        service, speaker = self.asked.speaker, self.asked.speaker.speaker

        async def work(job: Job) -> None:
            async def write(piece: bytes) -> None:
                seconds, delta = len(piece) / 2 / call.sample_rate, base64.b64encode(piece).decode()
                if not isinstance(text, str):  # The text is the server's too, so a late word is an underrun.
                    job.output(seconds)
                await job.send(self._send("response.output_audio.delta", **self._place, delta=delta))
                self._first_audio_at = self._first_audio_at or monotonic()
                self.voiced.note(seconds, self._speech.characters)

            call = await translate(fields, service, speaker, clip_loader(service, job))
            await synthesis.stream(text, call, job, self._speech, write)
            self.voiced.note(0, self._speech.characters)

        await service.run(work)

    def _of_item(self, entry: Entry) -> dict[str, Any]:
        return {"response_id": self.id, "output_index": list(self._output).index(entry)}

    @property
    def _place(self) -> dict[str, Any]:
        return self._of_item(self.message) | {"item_id": self.message.id, "content_index": 0}

    def _part(self) -> dict[str, str]:
        text = self.message.text
        return (
            {"type": "audio", "transcript": text}
            if self.asked.config.speaks
            else {"type": "text", "text": text}
        )

    def _ending(
        self, interruption: Interruption | None, failure: ApiError | None
    ) -> tuple[str, dict[str, Any] | None]:
        if interruption:
            return "cancelled", {"type": "cancelled", "reason": interruption}
        if failure:
            return "failed", {"type": "failed", "error": failure.body()}
        if self._was_cut_off:
            return "incomplete", {"type": "incomplete", "reason": "max_output_tokens"}
        return "completed", None

    def _resource(self, status: str, details: object) -> dict[str, Any]:
        (read, cached, written), frames = self._usage(), self._speech.frames
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": details,
            "output": [entry.resource() for entry in self._output],
            "conversation_id": self.asked.conversation_id,
            **self.asked.config.resource(),
            "metadata": self.asked.metadata,
            "usage": {
                "input_tokens": read,
                "output_tokens": written + frames,
                "total_tokens": read + written + frames,
                "input_token_details": {"text_tokens": read, "audio_tokens": 0, "cached_tokens": cached},
                "output_token_details": {"text_tokens": written, "audio_tokens": frames},
            },
        }


class Reading(Response):
    """Reads a text aloud, word for word."""

    def __init__(self, asked: Asked, text: str) -> None:
        super().__init__(asked)
        self.voiced.text, self.size = text, len(text)

    async def open(self) -> None:
        await super().open()
        await self._open_message()

    async def _make(self) -> None:
        fields, most = self.asked.config.voice, self.asked.config.max_output_tokens
        bound = {"max_frames": most, "max_new_tokens": None} if most else {}
        await self._speak(self.voiced.text, fields.model_copy(update=bound))

    async def _close_message(self) -> None:
        if self.message.text:
            await self._send(f"{self._words}.delta", **self._place, delta=self.message.text)
        await super()._close_message()

    def _usage(self) -> tuple[int, int, int]:
        return self._speech.prompt_tokens, 0, 0
