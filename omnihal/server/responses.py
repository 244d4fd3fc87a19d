"""A job's bytes as a response."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from omnihal.server.budget import MIB
from omnihal.server.errors import ApiError
from omnihal.server.job import Job, unless_hung_up

EVENT_STREAM = "text/event-stream"
KEEP_ALIVE_SECONDS = 15  # Proxies commonly drop a connection that is silent for 60.
MAX_WHOLE_BYTES = 512 * MIB


def event(data: object, name: str | None = None) -> bytes:
    """One server-sent event. It is ASCII, since some clients also end a line at U+2028."""
    line = f"data: {json.dumps(data, separators=(',', ':'), allow_nan=False)}\n\n"
    return (f"event: {name}\n{line}" if name else line).encode()


class Allowance:
    """The bytes that one whole reply may hold. Its choices or items share it."""

    def __init__(self, param: str | None) -> None:
        self._left, self._param, self._lock = MAX_WHOLE_BYTES, param, threading.Lock()

    def take(self, size: int) -> None:
        with self._lock:
            self._left -= size
            if self._left < 0:
                message = f"the reply passes {MAX_WHOLE_BYTES // MIB} MiB; stream it, or ask for less"
                raise ApiError(413, message, param=self._param, code="too_large")


def whole_response(
    pieces: Sequence[bytes], media_type: str, headers: Mapping[str, str] | None = None
) -> Response:
    """A large one goes in slices, since each copy of it on its way out would hold up the event loop."""
    if (size := sum(map(len, pieces))) <= MIB:
        return Response(b"".join(pieces), headers=headers, media_type=media_type)

    async def slices() -> AsyncIterator[bytes]:
        for piece in pieces:
            for start in range(0, len(piece), MIB):
                yield piece[start : start + MIB]
                await asyncio.sleep(0)

    sized = {**(headers or {}), "Content-Length": str(size)}
    return StreamingResponse(slices(), headers=sized, media_type=media_type)


def json_response(head: Mapping[str, object], name: str, entries: Sequence[bytes]) -> Response:
    """`head`, and a list under `name`. Its entries can run to megabytes, so their own threads wrote them."""
    listed = [piece for entry in entries for piece in (b", ", entry)][1:]
    start = json.dumps({**head, name: []}).removesuffix("]}").encode()
    return whole_response([start, *listed, b"]}"], "application/json")


class JobResponse(StreamingResponse):
    """Make it after `await job.started(request)`. It closes the job however the response ends.

    A failure after the first byte is sent as `on_error(error)`. With no `on_error`, as for raw audio, the
    connection is dropped before the body's end, so that the client cannot take a part for the whole.
    `opening` is sent first, and `ending()` after the last item of a job that succeeded. With `keep_alive`,
    a comment fills each long silence between events.
    """

    def __init__(
        self,
        job: Job[bytes],
        media_type: str,
        headers: Mapping[str, str] | None = None,
        on_error: Callable[[ApiError], bytes] | None = None,
        ending: Callable[[], bytes] = bytes,
        opening: bytes = b"",
        keep_alive: bool = False,
    ) -> None:
        self._job, self._on_error, self._ending, self._keep_alive = job, on_error, ending, keep_alive
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(
            self._pieces(opening), headers={**unbuffered, **(headers or {})}, media_type=media_type
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._job, suppress(ClientDisconnect, OSError, ApiError):
            await unless_hung_up(receive, self.stream_response(send), self._job.stalled)

    async def _pieces(self, opening: bytes) -> AsyncIterator[bytes]:
        if opening:
            yield opening
        try:
            async for piece in self._job:
                yield piece
                while self._keep_alive and await self._job.quiet_for(KEEP_ALIVE_SECONDS):
                    yield b": working\n\n"
            yield self._ending()
        except ApiError as error:
            if self._on_error is None:
                raise
            yield self._on_error(error)
