"""The socket's handshake."""

from fastapi import APIRouter, WebSocket

from omnihal.server.realtime.roles import Roles
from omnihal.server.realtime.session import Session
from omnihal.server.server import Served
from omnihal.server.speech.sockets import accepted

router = APIRouter()


@router.websocket("/v1/realtime")
async def realtime(
    websocket: WebSocket, server: Served, model: str | None = None, intent: str | None = None
) -> None:
    roles = Roles.find(server, model, transcribes=intent == "transcription")
    async with accepted(websocket, server, roles.main) as socket:
        await Session(socket, server, roles, model or roles.main.model_name).run()
