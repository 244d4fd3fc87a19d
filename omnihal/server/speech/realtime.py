"""`WS /v1/realtime`, as clients use it for plain speech: a response reads the user's words aloud."""

import asyncio
import reprlib
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from omnihal.server.errors import ApiError, as_api_error
from omnihal.server.service import Served, Service
from omnihal.server.speech import synthesis
from omnihal.server.speech.fields import SpeechFields
from omnihal.server.speech.names import check_model
from omnihal.server.speech.realtime_events import (
    LONGEST_ID,
    SAMPLE_RATE,
    ItemCreate,
    ResponseCancel,
    ResponseCreate,
    SessionUpdate,
    Settings,
)
from omnihal.server.speech.realtime_response import Asked, Events, Response, audio_output, new_id
from omnihal.server.speech.sockets import Socket, accepted, parse

MAX_EVENT_CHARACTERS = 1_048_576
MAX_RESPONSES = 256
RESPONSES_AT_ONCE = 4
"""Pipecat asks for every sentence as it gets it, and plays them in order. The rest wait in that order."""
_JUDGED_BY_SCHEMA = {"speed", "format", "sample_rate", "response_format"}
_SUPPORTED = "session.update, conversation.item.create, response.create, response.cancel"

router = APIRouter()


@router.websocket("/v1/realtime")
async def realtime(websocket: WebSocket, service: Served, model: str | None = None) -> None:
    check_model(service, model)
    async with accepted(websocket, service) as socket:
        await _Session(socket, service, model or service.model_name).run()


@dataclass(frozen=True)
class _Active:
    response: Response
    speaking: asyncio.Task[ApiError | None]
    ending: asyncio.Task[None]
    """Waits for `speaking`, however that ends, and sends the last events."""


class _Session:
    def __init__(self, socket: Socket, service: Service, model: str) -> None:
        self._socket, self._events, self._service = socket, Events(socket), service
        self._id, self._conversation_id, self._model = new_id("sess"), new_id("conv"), model
        self._fields = SpeechFields(response_format="pcm", sample_rate=SAMPLE_RATE, speed=1)
        self._instructions = self._unspoken = ""
        self._last_item_id: str | None = None
        self._active: dict[str, _Active] = {}
        self._turns = asyncio.Semaphore(RESPONSES_AT_ONCE)
        self._busy_at = monotonic()

    async def run(self) -> None:
        idle = self._service.options.stall_seconds
        try:
            await self._events.send("session.created", session=self._resource())
            while (left := idle if self._active else self._busy_at + idle - monotonic()) > 0:
                if (message := await self._socket.receive(left)) is not None:
                    await self._accept(message)
                    self._busy_at = monotonic()
            await self._socket.close(1000, f"idle for {idle:g} s")
        finally:
            for active in self._active.values():
                active.ending.cancel()
                active.speaking.cancel()

    async def _accept(self, message: str | bytes) -> None:
        cause = None
        try:
            if len(message) > MAX_EVENT_CHARACTERS:
                raise ApiError(413, f"the event is over {MAX_EVENT_CHARACTERS} characters", code="too_large")
            self._socket.share.resize(self._kept() + len(message))
            event = await parse(message)
            cause = event["event_id"][:LONGEST_ID] if isinstance(event.get("event_id"), str) else None
            await self._handle(event, cause)
        except WebSocketDisconnect:
            raise
        except Exception as error:
            await self._events.report(as_api_error(error), cause)

    async def _handle(self, event: dict[str, Any], cause: str | None) -> None:
        match event["type"]:
            case "session.update":
                await self._update(SessionUpdate.model_validate(event))
            case "conversation.item.create":
                await self._add(ItemCreate.model_validate(event))
            case "response.create":
                await self._respond(ResponseCreate.model_validate(event), cause)
            case "response.cancel":
                await self._cancel(ResponseCancel.model_validate(event))
            case other:
                message = f"this server only speaks, and has no {reprlib.repr(other)}; it takes: {_SUPPORTED}"
                raise ApiError(400, message, param="type", code="unsupported_event")

    async def _update(self, event: SessionUpdate) -> None:
        session = event.session
        check_model(self._service, session.model)
        fields = self._with(session)
        # On Base the voice may be left to each response, and the other fields cannot be judged without one.
        voiced = fields.voice_name or fields.ref_audio or fields.speaker_embedding
        if session.audio.output.model_fields_set - _JUDGED_BY_SCHEMA and (
            voiced or self._service.speaker.task != "base"
        ):
            await synthesis.check_session(fields, self._service)
        self._fields = fields
        self._instructions = self._instructions if session.instructions is None else session.instructions
        await self._events.send("session.updated", session=self._resource())

    async def _add(self, event: ItemCreate) -> None:
        item, previous = event.item, self._last_item_id
        if event.previous_item_id not in (None, previous or "root"):
            raise ApiError(400, "items are only appended; leave it out", param="previous_item_id")
        if item.words:
            unspoken = f"{self._unspoken}\n{item.words}".lstrip()
            synthesis.check_input(unspoken, streamed=True)
            self._unspoken = unspoken
        self._last_item_id = item.id or new_id("item")
        added = item.model_dump() | {
            "id": self._last_item_id,
            "object": "realtime.item",
            "status": "completed",
        }
        for kind in ("conversation.item.added", "conversation.item.done"):
            await self._events.send(kind, previous_item_id=previous, item=added)

    async def _respond(self, event: ResponseCreate, cause: str | None) -> None:
        asked = event.response
        fields, in_band = self._with(asked), asked.conversation == "auto"
        if in_band and self._in_band():
            message = 'the conversation has a response under way; wait for it, or set conversation to "none"'
            raise ApiError(400, message, code="conversation_already_has_active_response")
        if len(self._active) >= MAX_RESPONSES:
            raise ApiError(429, f"{MAX_RESPONSES} responses are under way; wait for some", code="queue_full")
        text = (
            self._unspoken if asked.input is None else "\n".join(item.words for item in asked.input).strip()
        )
        if not text:
            message = "there is nothing to speak; send the words as a user's input_text, not as instructions"
            raise ApiError(400, message, param="input")
        synthesis.check_input(text, streamed=True)
        conversation = self._conversation_id if in_band else None
        what = Asked(text, fields, asked.metadata, conversation, self._last_item_id, cause)
        response = Response(what, self._events, self._service)
        if in_band:
            self._last_item_id = response.item_id
            self._unspoken = "" if asked.input is None else self._unspoken
        await response.open()
        speaking = asyncio.create_task(response.speak(self._turns))
        self._active[response.id] = _Active(
            response, speaking, asyncio.create_task(self._end(response, speaking))
        )

    async def _end(self, response: Response, speaking: asyncio.Task[ApiError | None]) -> None:
        await asyncio.wait([speaking])
        with suppress(WebSocketDisconnect):
            await response.close(speaking.cancelled(), None if speaking.cancelled() else speaking.result())
        del self._active[response.id]
        self._socket.share.resize(min(self._kept(), self._socket.share.size))
        self._busy_at = monotonic()

    async def _cancel(self, event: ResponseCancel) -> None:
        active = self._active.get(event.response_id) if event.response_id else self._in_band()
        if active is None:
            raise ApiError(400, "no such response is under way", code="response_cancel_not_active")
        active.speaking.cancel()
        await active.ending  # A client that interrupts may ask for the next response at once.

    def _kept(self) -> int:
        """The characters of text and of clips that the session holds."""
        asked = [each.response.asked for each in self._active.values()]
        clips = {self._fields.ref_audio, *(each.fields.ref_audio for each in asked)}
        return sum(len(each or "") for each in (self._unspoken, *clips, *(each.text for each in asked)))

    def _in_band(self) -> _Active | None:
        return next((each for each in self._active.values() if each.response.asked.conversation_id), None)

    def _with(self, settings: Settings) -> SpeechFields:
        settings.check()
        fields, most = settings.audio.output.over(self._fields), settings.max_output_tokens
        if most is None:
            return fields
        return fields.model_copy(
            update={"max_frames": None if most == "inf" else most, "max_new_tokens": None}
        )

    def _resource(self) -> dict[str, Any]:
        output = audio_output(self._fields) | {"speed": self._fields.speed}
        return {
            "id": self._id,
            "object": "realtime.session",
            "type": "realtime",
            "model": self._model,
            "output_modalities": ["audio"],
            "instructions": self._instructions,
            "tools": [],
            "max_output_tokens": self._fields.max_frames or "inf",
            "audio": {"input": {"turn_detection": None}, "output": output},
        }
