"""One client's connections. A reply that the API does not document is an exception."""

import asyncio
import json
import random
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus

from tests.stress.soak.answers import Answer

Json = dict[str, Any]
Ask = Callable[["Wire", random.Random], Awaitable[Answer]]
"""A kind of request. All that bears on its answer comes from the generator, so a seed repeats it."""

_SMALL_WINDOW = (socket.SOL_SOCKET, socket.SO_RCVBUF, 32_768)  # So that a slow reader is felt sooner.


class Refused(Exception):
    """An error in OpenAI's envelope: as a status, in a stream, or on a WebSocket."""

    def __init__(self, error: Json, status: int | None = None) -> None:
        super().__init__(f"{status or 'an event'} {error['code']}: {error['message']}")
        self.code, self.status = error["code"], status


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


class Wire:
    def __init__(self, port: int) -> None:
        self.dawdles = 0
        """How many more times it stops reading for a while."""
        self._port = port
        transport = httpx.AsyncHTTPTransport(verify=False, socket_options=[_SMALL_WINDOW])
        self._http = httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=None, trust_env=False
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def send(self, method: str, path: str, **request: Any) -> tuple[Mapping[str, str], bytes]:
        body = bytearray()
        async with self._http.stream(method, path, **request) as response:
            async for piece in response.aiter_bytes():
                body += piece
                await self._dawdle()
        if response.status_code != 200:
            require(response.status_code != 429 or "retry-after" in response.headers, "no Retry-After")
            raise Refused(json.loads(body)["error"], response.status_code)
        return response.headers, bytes(body)

    async def json(self, method: str, path: str, **request: Any) -> Json:
        return json.loads((await self.send(method, path, **request))[1])

    async def events(self, path: str, **request: Any) -> list[Json]:
        """`[DONE]` is an empty one."""
        lines = (await self.send("POST", path, **request))[1].decode().split("\n")
        data = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
        return [{} if each == "[DONE]" else _event(each) for each in data]

    async def refusal(self, status: int, method: str, path: str, **request: Any) -> Answer:
        try:
            await self.send(method, path, **request)
        except Refused as refused:
            if refused.status == status:
                return []
            raise
        raise AssertionError(f"{method} {path} gave 200, and not {status}")

    @asynccontextmanager
    async def websocket(self, path: str) -> AsyncIterator[ClientConnection]:
        with socket.create_connection(("127.0.0.1", self._port)) as direct:
            direct.setsockopt(*_SMALL_WINDOW)
            url = f"ws://127.0.0.1:{self._port}{path}"
            try:
                connection = await connect(
                    url, sock=direct, open_timeout=None, ping_interval=None, max_size=None, max_queue=2
                )
            except InvalidStatus as error:
                response = error.response
                raise Refused(json.loads(response.body or b"")["error"], response.status_code) from None
            try:
                yield connection
                await connection.close()
            finally:
                connection.transport.abort()  # A hang-up says no goodbye.
                await connection.wait_closed()

    async def receive(self, connection: ClientConnection) -> Json:
        """A binary frame is `{"type": "binary", "data": ...}`."""
        await self._dawdle()
        message = await connection.recv()
        return _event(message) if isinstance(message, str) else {"type": "binary", "data": message}

    async def _dawdle(self) -> None:
        if self.dawdles:
            self.dawdles -= 1
            await asyncio.sleep(0.5)


def _event(text: str) -> Json:
    event = json.loads(text)
    if isinstance(event.get("error"), dict):
        raise Refused(event["error"])
    return event


async def probes(wire: Wire, rng: random.Random) -> Answer:
    """What every kind of model answers, awake or asleep."""
    for path in ("/health", "/v1/models", "/metrics", "/is_sleeping", "/"):
        await wire.send("GET", path)
    return await wire.refusal(404, "GET", f"/{rng.random()}")
