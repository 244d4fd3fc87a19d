"""One response of `/v1/realtime`, from `response.created` to `response.done`."""

import asyncio
import base64
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import WebSocketDisconnect

from omnihal.server.errors import ApiError
from omnihal.server.job import Run
from omnihal.server.service import Service
from omnihal.server.speech import synthesis
from omnihal.server.speech.fields import SpeechFields
from omnihal.server.speech.sockets import Socket
from omnihal.server.speech.synthesis import Outcome
from omnihal.server.speech.translation import clip_loader, translate
from omnihal.speech.speaker import Speaker


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def audio_output(fields: SpeechFields) -> dict[str, Any]:
    return {"format": {"type": "audio/pcm", "rate": fields.sample_rate}, "voice": fields.voice_name}


@dataclass(frozen=True)
class Events:
    socket: Socket

    async def send(self, kind: str, **members: object) -> None:
        await self.socket.send({"type": kind, "event_id": new_id("event"), **members})

    async def report(self, error: ApiError, cause: str | None) -> None:
        """`cause` is the id of the client's event."""
        await self.send(
            "error", error=error.body() | {"code": error.code or "invalid_value", "event_id": cause}
        )


@dataclass(frozen=True)
class Asked:
    """What a response was asked for."""

    text: str
    fields: SpeechFields
    metadata: dict[str, Any] | None
    conversation_id: str | None
    """None out of band."""
    previous_item_id: str | None
    cause: str | None


class Response:
    def __init__(self, asked: Asked, events: Events, service: Service) -> None:
        self.id, self.item_id, self.asked = new_id("resp"), new_id("item"), asked
        self._events, self._service, self._outcome = events, service, Outcome()
        self._place = {"response_id": self.id, "item_id": self.item_id, "output_index": 0, "content_index": 0}

    async def open(self) -> None:
        send, item = self._events.send, self._item("in_progress", [])
        await send("response.created", response=self._resource("in_progress", None, []) | {"usage": None})
        await send("response.output_item.added", response_id=self.id, output_index=0, item=item)
        if self.asked.conversation_id:
            await send("conversation.item.added", previous_item_id=self.asked.previous_item_id, item=item)
        await send("response.content_part.added", **self._place, part={"type": "audio", "transcript": ""})

    async def speak(self, turns: asyncio.Semaphore) -> ApiError | None:
        """Returns why it failed, if it did."""
        try:
            async with turns:
                with self._service.start(partial(self._deltas, self._service.speaker)) as job:
                    async for delta in job:
                        await self._events.send("response.output_audio.delta", **self._place, delta=delta)
        except ApiError as error:
            return error
        except WebSocketDisconnect:  # The session's reader sees it too.
            pass
        return None

    async def close(self, cancelled: bool, failure: ApiError | None) -> None:
        send, (status, details) = self._events.send, self._ending(cancelled, failure)
        if failure:
            await self._events.report(failure, self.asked.cause)
        completed = status == "completed"
        said = self.asked.text if completed else self.asked.text[: self._outcome.characters]
        item = self._item(
            "completed" if completed else "incomplete", [{"type": "output_audio", "transcript": said}]
        )
        if said:
            await send("response.output_audio_transcript.delta", **self._place, delta=said)
        await send("response.output_audio.done", **self._place)
        await send("response.output_audio_transcript.done", **self._place, transcript=said)
        await send("response.content_part.done", **self._place, part={"type": "audio", "transcript": said})
        await send("response.output_item.done", response_id=self.id, output_index=0, item=item)
        if self.asked.conversation_id:
            await send("conversation.item.done", previous_item_id=self.asked.previous_item_id, item=item)
        await send("response.done", response=self._resource(status, details, [item]))

    def _deltas(self, speaker: Speaker, run: Run) -> Iterator[str]:
        load = clip_loader(self._service, run)
        call = translate(self.asked.fields, self._service, speaker, load)
        for piece in synthesis.streamed(self.asked.text, call, run, self._outcome):
            yield base64.b64encode(piece).decode()

    def _ending(self, cancelled: bool, failure: ApiError | None) -> tuple[str, dict[str, Any] | None]:
        if cancelled:
            return "cancelled", {"type": "cancelled", "reason": "client_cancelled"}
        if failure:
            return "failed", {"type": "failed", "error": failure.body()}
        if self._outcome.finish_reason == "length":
            return "incomplete", {"type": "incomplete", "reason": "max_output_tokens"}
        return "completed", None

    def _item(self, status: str, content: list[dict[str, str]]) -> dict[str, Any]:
        message = {"object": "realtime.item", "type": "message", "role": "assistant"}
        return {"id": self.item_id, **message, "status": status, "content": content}

    def _resource(self, status: str, details: object, output: list[dict[str, Any]]) -> dict[str, Any]:
        tokens, frames = self._outcome.prompt_tokens, self._outcome.frames
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": details,
            "output": output,
            "conversation_id": self.asked.conversation_id,
            "output_modalities": ["audio"],
            "max_output_tokens": self.asked.fields.max_frames or "inf",
            "audio": {"output": audio_output(self.asked.fields)},
            "metadata": self.asked.metadata,
            "usage": {
                **self._outcome.usage(),
                "input_token_details": {"text_tokens": tokens, "audio_tokens": 0, "cached_tokens": 0},
                "output_token_details": {"text_tokens": 0, "audio_tokens": frames},
            },
        }
