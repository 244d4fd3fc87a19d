"""How uvicorn speaks on a connection, and when it gives up on one."""

import asyncio
import socket

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from omnihal.server.bodies import MIB

IDLE_SECONDS = 75  # Longer than clients and proxies keep a connection, so they close it first.
FLUSH_SECONDS = 3
MAX_MESSAGE_BYTES = 32 * MIB  # A WebSocket's first message may carry a reference clip.


def configure(app: ASGIApp, listener: socket.socket, stall_seconds: float) -> uvicorn.Config:
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Otherwise a reply that nobody reads is held for ever.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(stall_seconds * 1000))
    return uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        server_header=False,
        http=_Connection,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=FLUSH_SECONDS,
        ws="websockets-sansio",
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
