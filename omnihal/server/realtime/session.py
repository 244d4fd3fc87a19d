"""One socket's session: takes its events in order, and starts and stops its responses."""

import reprlib
from collections.abc import Sequence
from time import monotonic
from typing import Any

from fastapi import WebSocketDisconnect

from omnihal.server.errors import ApiError, as_api_error
from omnihal.server.realtime import events
from omnihal.server.realtime.config import DEFAULT_INSTRUCTIONS, Config
from omnihal.server.realtime.history import Entry, History
from omnihal.server.realtime.input_events import Append, InputUpdate, read_pcm
from omnihal.server.realtime.listener import Listener
from omnihal.server.realtime.outbox import Outbox, new_id
from omnihal.server.realtime.reply import Reply
from omnihal.server.realtime.responder import Responder
from omnihal.server.realtime.response import Asked, Reading
from omnihal.server.realtime.roles import ONLY_HEARS, ONLY_SPEAKS, Roles
from omnihal.server.server import Server
from omnihal.server.speech import synthesis
from omnihal.server.speech.names import is_openai_model
from omnihal.server.speech.sockets import Socket, parse
from omnihal.server.transcription import OPENAI_MODELS as TRANSCRIBERS

MAX_EVENT_CHARACTERS = 1_048_576
MAX_AUDIO_EVENT_CHARACTERS = 15 * MAX_EVENT_CHARACTERS
_JUDGED_BY_SCHEMA = {"speed", "format", "sample_rate", "response_format"}


class Session:
    def __init__(self, socket: Socket, server: Server, roles: Roles, model: str) -> None:
        self._socket, self._outbox, self._server, self._roles = socket, Outbox(socket), server, roles
        self._id, self._conversation_id, self._model = new_id("sess"), new_id("conv"), model
        self._config = Config(DEFAULT_INSTRUCTIONS if roles.writer else "")
        self._history, self._responder = History(), Responder(self._after_response)
        self._listener: Listener | None = None
        if ears := roles.transcriber:
            self._listener = Listener(ears, self._outbox, self._history, self._interrupt, self._after_turn)
        self._unspoken = ""
        """With no writer: the user's words since the last response."""
        self._owes_answer = False
        self._busy_at = monotonic()

    async def run(self) -> None:
        idle = self._server.options.stall_seconds
        try:
            await self._outbox.send("session.created", session=self._resource())
            while (left := idle if self._responder.responses else self._busy_at + idle - monotonic()) > 0:
                if (message := await self._socket.receive(left)) is not None:
                    await self._accept(message)
                    self._busy_at = monotonic()
            await self._socket.close(1000, f"idle for {idle:g} s")
        finally:
            self._responder.close()
            if self._listener:
                self._listener.close()

    async def _accept(self, message: str | bytes) -> None:
        cause = None
        try:
            _check_size(message, MAX_AUDIO_EVENT_CHARACTERS if self._listener else MAX_EVENT_CHARACTERS)
            self._socket.share.resize(self._kept() + len(message))
            event = await parse(message)
            cause = event["event_id"][: events.LONGEST_ID] if isinstance(event.get("event_id"), str) else None
            if event["type"] not in ("input_audio_buffer.append", "conversation.item.create"):
                _check_size(message, MAX_EVENT_CHARACTERS)
            await self._handle(event, cause)
        except WebSocketDisconnect:
            raise
        except Exception as error:
            await self._outbox.report(as_api_error(error), cause)

    async def _handle(self, event: dict[str, Any], cause: str | None) -> None:
        match event["type"]:
            case "input_audio_buffer.append":
                await self._ears("type").append(read_pcm(Append.model_validate(event).audio))
            case "input_audio_buffer.commit":
                await self._ears("type").commit()
            case "input_audio_buffer.clear":
                await self._ears("type").clear()
                await self._after_turn(False)
            case "session.update":
                await self._update(event)
            case "conversation.item.create":
                await self._add(events.ItemCreate.model_validate(event))
            case "conversation.item.truncate":
                await self._truncate(events.ItemTruncate.model_validate(event))
            case "conversation.item.retrieve":
                entry = self._history.find(events.OfItem.model_validate(event).item_id)
                await self._outbox.send("conversation.item.retrieved", item=entry.resource())
            case "conversation.item.delete":
                entry = self._history.find(events.OfItem.model_validate(event).item_id)
                self._history.remove([entry])
                await self._outbox.send("conversation.item.deleted", item_id=entry.id)
            case "response.create":
                await self._respond(events.ResponseCreate.model_validate(event).response, cause)
            case "response.cancel":
                id = events.ResponseCancel.model_validate(event).response_id
                if not await self._responder.cancel("client_cancelled", id):
                    raise ApiError(400, "no such response is under way", code="response_cancel_not_active")
            case other:
                message = f"this server has no event {reprlib.repr(other)}"
                raise ApiError(400, message, param="type", code="unsupported_event")

    def _ears(self, param: str) -> Listener:
        if self._listener is None:
            raise ApiError(400, ONLY_SPEAKS, param=param, code="unsupported_event")
        return self._listener

    async def _update(self, event: dict[str, Any]) -> None:
        """All of it, or nothing."""
        session, roles = events.SessionUpdate.model_validate(event).session, self._roles
        if session.type == "transcription":
            roles = Roles(self._ears("session.type").service)
        elif session.model and session.model not in roles.main.names:
            roles = self._roles_for(session.model)
        config = self._changed(session, roles)
        # On Base the voice may be left to each response, and the other fields cannot be judged without one.
        voiced = config.voice.voice_name or config.voice.ref_audio or config.voice.speaker_embedding
        if (
            (speaker := roles.speaker)
            and session.audio.output.model_fields_set - _JUDGED_BY_SCHEMA
            and (voiced or speaker.speaker.task != "base")
        ):
            await synthesis.check_session(config.voice, speaker)
        if listener := self._listener:
            given = InputUpdate.model_validate(event).session.audio.input
            name = given.transcription.model
            listener.configure(
                self._server.find("transcription", name, TRANSCRIBERS) if name else listener.service, given
            )
        if roles.main is not self._roles.main:
            self._model = session.model or roles.main.model_name
        self._config, self._roles = config, roles
        await self._outbox.send("session.updated", session=self._resource())

    def _roles_for(self, model: str) -> Roles:
        """OpenAI's names leave a session as it is."""
        if is_openai_model(model):
            return self._roles
        roles = Roles.find(self._server, model)
        if roles.transcriber and not self._listener:
            raise ApiError(400, ONLY_SPEAKS, param="model")
        return roles

    def _changed(self, given: events.Settings, roles: Roles) -> Config:
        if not roles.writer and "audio" not in given.output_modalities:
            raise ApiError(400, ONLY_SPEAKS if roles.speaker else ONLY_HEARS, param="output_modalities")
        if not roles.writer and given.tools:
            raise ApiError(400, ONLY_SPEAKS if roles.speaker else ONLY_HEARS, param="tools")
        return self._config.changed_by(given)

    async def _add(self, event: events.ItemCreate) -> None:
        entry, previous = _entry(event.item), self._history.last_id
        if event.previous_item_id not in (None, previous or "root"):
            raise ApiError(400, "items are only appended; leave it out", param="previous_item_id")
        if event.item.audio is not None:
            await self._ears("item.content[0].type").take(entry, read_pcm(event.item.audio))
            return
        _check_size(entry.text, MAX_EVENT_CHARACTERS)
        if entry.role == "user" and entry.text and not self._roles.writer:
            unspoken = f"{self._unspoken}\n{entry.text}".lstrip()
            synthesis.check_input(unspoken, streamed=True)
            self._unspoken = unspoken
        self._history.add(entry)
        for kind in ("conversation.item.added", "conversation.item.done"):
            await self._outbox.send(kind, previous_item_id=previous, item=entry.resource())

    async def _truncate(self, event: events.ItemTruncate) -> None:
        entry = self._history.find(event.item_id)
        if entry.voiced is None:
            raise ApiError(400, "only the assistant's audio can be truncated", param="item_id")
        if entry.status == "in_progress":
            await self._responder.cancel("client_cancelled")
        entry.text = entry.voiced.heard_in(event.audio_end_ms / 1000)
        await self._outbox.send("conversation.item.truncated", **event.model_dump())

    async def _respond(self, given: events.Response, cause: str | None) -> None:
        roles, in_band = self._roles, given.conversation == "auto"
        if roles.speaker is None:
            raise ApiError(400, ONLY_HEARS, param="type", code="unsupported_event")
        config, items = self._changed(given, roles), given.input
        self._responder.check_room(in_band)
        if any(item.audio is not None for item in items or ()):
            raise ApiError(400, "a response's input is text; add audio to the conversation", param="input")
        conversation = self._conversation_id if in_band else None
        asked = Asked(config, given.metadata, conversation, cause, roles.speaker, self._outbox, self._history)
        entries = self._history.entries if items is None else list(map(_entry, items))
        words = "\n".join(entry.text for entry in entries if entry.role == "user").strip() if items else ""
        # Clients that want only speech send their words as the input, whatever the server could do.
        if roles.writer and not (words and config.speaks):
            self._owes_answer &= not in_band
            await self._responder.start(Reply(asked, roles.writer, entries))
            return
        if not (text := self._unspoken if items is None else words):
            message = "there is nothing to speak; send the words as a user's input_text, not as instructions"
            raise ApiError(400, message, param="input")
        synthesis.check_input(text, streamed=True)
        if in_band and items is None:
            self._unspoken = ""
        await self._responder.start(Reading(asked, text))

    async def _interrupt(self) -> None:
        assert self._listener is not None
        detection, response = self._listener.settings.turn_detection, self._responder.in_band
        if response and detection.interrupt_response:
            await self._responder.cancel("turn_detected")
            # The question still stands, even if this turns out to be a cough.
            self._owes_answer |= detection.create_response and response.is_blank

    async def _after_turn(self, asks: bool) -> None:
        """An answer waits until the user has finished, and until the last one has."""
        if not (self._listener and self._roles.writer):
            return
        self._owes_answer |= asks and self._listener.settings.turn_detection.create_response
        if self._owes_answer and not (self._listener.is_busy or self._responder.in_band):
            try:
                await self._respond(events.Response(), None)
            except ApiError as error:
                await self._outbox.report(error, None)

    async def _after_response(self) -> None:
        self._history.trim()
        self._socket.share.resize(min(self._kept(), self._socket.share.size))
        self._busy_at = monotonic()
        await self._after_turn(False)

    def _kept(self) -> int:
        """The characters of text and of clips, and the bytes of audio, that the session holds."""
        responses = self._responder.responses
        configs = [self._config, *(response.asked.config for response in responses)]
        texts = {
            text for each in configs for text in (each.voice.ref_audio, each.instructions, each.tools_json)
        }
        held = sum(len(text or "") for text in (self._unspoken, *texts)) + sum(
            each.size for each in responses
        )
        return held + self._history.size + (self._listener.size if self._listener else 0)

    def _resource(self) -> dict[str, Any]:
        heard = self._listener.settings.resource() if self._listener else {"turn_detection": None}
        if self._roles.speaker is None:
            kind = {"object": "realtime.transcription_session", "type": "transcription"}
            return {"id": self._id, **kind, "audio": {"input": heard}}
        config, shown = self._config, self._config.resource()
        return {
            "id": self._id,
            "object": "realtime.session",
            "type": "realtime",
            "model": self._model,
            "instructions": config.instructions,
            "tools": config.text.get("tools", []),
            **shown,
            "audio": shown["audio"] | {"input": heard},
        }


def _entry(item: events.Item) -> Entry:
    id = item.id or new_id("item")
    if item.type == "function_call":
        return Entry(id, "assistant", item.type, item.arguments, call_id=item.call_id, name=item.name)
    if item.type == "function_call_output":
        return Entry(id, "tool", item.type, item.output, call_id=item.call_id)
    if item.audio is not None:
        return Entry(id, "user", "input_audio")
    text = "\n".join(part.text or part.transcript for part in item.content).strip()
    return Entry(id, item.role, "output_text" if item.role == "assistant" else "input_text", text)


def _check_size(text: Sequence[object], most: int) -> None:
    if len(text) > most:
        raise ApiError(413, f"the event is over {most} characters", code="too_large")
