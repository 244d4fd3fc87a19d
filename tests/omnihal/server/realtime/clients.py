"""How the realtime tests read the official client's events."""

import base64

from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

EVENT = TypeAdapter(RealtimeServerEvent)


def receive(connection):
    """Checked against the official types, which the client itself does not do."""
    return EVENT.validate_json(connection.recv_bytes())


def until(connection, kind):
    events = [receive(connection)]
    while events[-1].type != kind:
        assert events[-1].type != "error" or kind == "response.done", events[-1]
        events.append(receive(connection))
    return events


def audio(events, id=None):
    deltas = [each for each in events if each.type == "response.output_audio.delta"]
    return b"".join(base64.b64decode(each.delta) for each in deltas if id in (None, each.response_id))


def said(text, role="user"):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
