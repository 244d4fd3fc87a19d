"""A WebSocket that carries JSON objects, with limits on their size and on a reader's stalls."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from fastapi import WebSocket, WebSocketDisconnect
from starlette.types import Message

from omnihal.server.access import KEY_SUBPROTOCOL
from omnihal.server.budget import Share
from omnihal.server.errors import ApiError
from omnihal.server.json_input import read_json
from omnihal.server.server import Server
from omnihal.server.service import Service

MAX_SOCKETS = 2048
_PARSED_ON_THE_LOOP = 16_384


@asynccontextmanager
async def accepted(websocket: WebSocket, server: Server, service: Service) -> AsyncIterator["Socket"]:
    """Refuses the handshake with 503 or 429. The block ends quietly when the client leaves."""
    server.check_ready()
    if server.open_sockets >= MAX_SOCKETS:
        service.metrics.rejected.labels("queue_full").inc()
        raise ApiError(429, f"the server has {MAX_SOCKETS} open WebSockets; try again", code="queue_full")
    # A browser drops the connection unless one of the subprotocols that it offered is chosen.
    offered = websocket.scope.get("subprotocols", ())
    known = [name for name in offered if name == "realtime" or name.startswith(KEY_SUBPROTOCOL)]
    socket = Socket(websocket, server)
    server.open_sockets += 1
    try:
        await websocket.accept("realtime" if "realtime" in known else next(iter(known), None))
        with suppress(WebSocketDisconnect):
            yield socket
    finally:
        server.open_sockets -= 1
        socket.share.release()


class Socket:
    """Once the client has gone, `send` and `receive` raise `WebSocketDisconnect`."""

    def __init__(self, websocket: WebSocket, server: Server) -> None:
        self.share = Share(server.budget)
        """For what the session keeps of the messages."""
        self._websocket, self._stall_seconds = websocket, server.options.stall_seconds
        self._gone = False

    async def receive(self, seconds: float) -> str | bytes | None:
        """None if nothing came in time."""
        await asyncio.sleep(0)  # One read may bring thousands of messages, and others must run between them.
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
        await asyncio.sleep(0)  # A send does not suspend, so a lost connection would go unnoticed.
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
    parsed = read_json(message.encode())
    if not isinstance(parsed, dict) or not isinstance(parsed.get("type"), str):
        raise ApiError(400, "a message must be a JSON object with a type", param="type", code="invalid_event")
    return parsed
