"""A WebSocket that carries JSON objects, with limits on their size and on a reader's stalls."""

import asyncio
import json
from contextlib import suppress
from typing import Any

import anyio
from fastapi import WebSocket, WebSocketDisconnect
from starlette.types import Message

from omnihal.server.bodies import JsonShape
from omnihal.server.errors import ApiError
from omnihal.server.gate import KEY_SUBPROTOCOL
from omnihal.server.service import Service

_PARSED_ON_THE_LOOP = 16_384


class Socket:
    """Once the client has gone, `send` and `receive` raise `WebSocketDisconnect`."""

    def __init__(self, websocket: WebSocket, service: Service) -> None:
        self._websocket, self._stall_seconds = websocket, service.options.stall_seconds
        self._gone = False

    async def accept(self) -> None:
        # A browser drops the connection unless one of the subprotocols that it offered is chosen.
        offered = self._websocket.scope.get("subprotocols", ())
        known = [name for name in offered if name == "realtime" or name.startswith(KEY_SUBPROTOCOL)]
        await self._websocket.accept("realtime" if "realtime" in known else next(iter(known), None))

    async def receive(self, seconds: float) -> str | bytes | None:
        """None if nothing came in time."""
        if self._gone:
            raise WebSocketDisconnect
        with anyio.move_on_after(seconds):
            message = await self._websocket.receive()
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            return message.get("text") or message.get("bytes") or ""
        return None

    async def send(self, message: dict[str, Any] | bytes) -> None:
        content = {"bytes": message} if isinstance(message, bytes) else {"text": json.dumps(message)}
        await self._send({"type": "websocket.send", **content})

    async def close(self, code: int = 1000, reason: str = "") -> None:
        await self._send({"type": "websocket.close", "code": code, "reason": reason})

    async def _send(self, message: Message) -> None:
        if not self._gone:
            with (
                suppress(WebSocketDisconnect, RuntimeError, OSError),
                anyio.move_on_after(self._stall_seconds),
            ):
                return await self._websocket.send(message)
        self._gone = True
        raise WebSocketDisconnect


async def parse(message: str | bytes) -> dict[str, Any]:
    """An object whose `type` is a string."""
    if not isinstance(message, str):
        raise ApiError(400, "send JSON in text frames, not binary ones", code="invalid_event")
    return (
        _parse(message) if len(message) <= _PARSED_ON_THE_LOOP else await asyncio.to_thread(_parse, message)
    )


def _parse(message: str) -> dict[str, Any]:
    JsonShape().add(message.encode())
    try:
        parsed = json.loads(message)
    except ValueError as error:
        raise ApiError(400, f"the message is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(parsed, dict) or not isinstance(parsed.get("type"), str):
        raise ApiError(400, "a message must be a JSON object with a type", param="type", code="invalid_event")
    return parsed
