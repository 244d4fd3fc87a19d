"""uvicorn's settings, and the two limits that it has no setting for."""

import asyncio
import socket
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

from omnihal.server.budget import MIB, Budget, Share
from omnihal.server.errors import ApiError
from omnihal.server.gate import MAX_HEAD_BYTES

IDLE_SECONDS = 75  # Longer than clients and proxies keep a connection, so they close it first.
FLUSH_SECONDS = 3
MAX_MESSAGE_BYTES = 32 * MIB  # A WebSocket's first message may carry a reference clip.
MAX_BACKLOG_BYTES = 2 * MAX_MESSAGE_BYTES
MAX_FRAGMENTS = 65_536
_DISCARD_SECONDS = 1
_TRY_AGAIN_LATER = 1013


def configure(app: ASGIApp, listener: socket.socket, stall_seconds: float, budget: Budget) -> uvicorn.Config:
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Otherwise a reply that nobody reads is held for ever.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(stall_seconds * 1000))
    return uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        server_header=False,
        http=_Connection,
        h11_max_incomplete_event_size=2 * MAX_HEAD_BYTES,  # Below this, the `Gate` says what is wrong.
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=FLUSH_SECONDS,
        ws=partial(_Socket, budget),  # type: ignore[arg-type]
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_timeout=stall_seconds,  # A ping waits behind the audio that a player has yet to read.
    )


class _Connection(H11Protocol):
    """Closes unless a request's headers are whole in time. uvicorn's own timer stops at their first byte.

    It is h11 even where httptools is installed, which loses the body of a request that offers HTTP/2.
    """

    _timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._start_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _start_timer(self) -> None:
        self._timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def _close_if_idle(self) -> None:
        upgraded = self.transport.get_protocol() is not self
        if not upgraded and (self.cycle is None or self.cycle.response_complete):
            self.transport.close()


class _Socket(WebSocketsSansIOProtocol):
    """Bounds what a WebSocket holds below the application: a message's fragments, and the answers to pings.

    Its backlog is all that it has sent since a message was taken while nothing waited to be read.
    """

    def __init__(self, budget: Budget, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._backlog, self._refused = Share(budget), False

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return None
        try:
            self._backlog.add(len(data))
        except ApiError as error:
            return self._drop(error.detail)
        if self._backlog.size > MAX_BACKLOG_BYTES:
            return self._drop(f"{MAX_BACKLOG_BYTES // MIB} MiB came with no whole message, or nothing read")
        return super().data_received(data)

    def handle_cont(self, event: Frame) -> None:
        if len(self.frames) < MAX_FRAGMENTS:
            super().handle_cont(event)
        elif not self._refused:
            self._drop(f"a message has more than {MAX_FRAGMENTS} fragments")

    def handle_parser_exception(self) -> None:
        self._refuse()

    async def receive(self) -> Any:
        message = await super().receive()
        if not self.transport.get_write_buffer_size():
            self._backlog.release()
        return message

    def connection_lost(self, exc: Exception | None) -> None:
        self._backlog.release()
        super().connection_lost(exc)

    def _drop(self, reason: str) -> None:
        self.conn.fail(_TRY_AGAIN_LATER, reason)
        self._refuse()

    def _refuse(self) -> None:
        """Input is thrown away for a moment. Closing now would reset the connection, and lose the reason."""
        self._refused = self.close_sent = True
        self.transport.write(b"".join(self.conn.data_to_send()))
        self.close_timer = self.loop.call_later(_DISCARD_SECONDS, self.transport.abort)
