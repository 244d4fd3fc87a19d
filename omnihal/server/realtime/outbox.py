"""The events that a session sends."""

import secrets
from dataclasses import dataclass

from omnihal.server.errors import ApiError
from omnihal.server.speech.sockets import Socket


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


@dataclass(frozen=True)
class Outbox:
    socket: Socket

    async def send(self, kind: str, **members: object) -> None:
        await self.socket.send({"type": kind, "event_id": new_id("event"), **members})

    async def report(self, error: ApiError, cause: str | None) -> None:
        """`cause` is the id of the client's event."""
        await self.send(
            "error", error=error.body() | {"code": error.code or "invalid_value", "event_id": cause}
        )
