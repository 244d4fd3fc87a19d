"""A job's bytes as a response, whole or streamed."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

import anyio
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from omnihal.server.budget import MIB
from omnihal.server.errors import HUNG_UP, ApiError
from omnihal.server.job import STALLED, Job
from omnihal.server.service import Service

EVENT_STREAM = "text/event-stream"
KEEP_ALIVE_SECONDS = 15  # Proxies commonly drop a connection that is silent for 60.
MAX_WHOLE_BYTES = 512 * MIB

Write = Callable[[bytes], Awaitable[None]]
compact_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
"""It is ASCII, since some clients of a stream also end a line at U+2028."""


def event(data: object, name: str | None = None) -> bytes:
    """One server-sent event."""
    line = f"data: {compact_json(data)}\n\n"
    return (f"event: {name}\n{line}" if name else line).encode()


def error_event(error: ApiError) -> bytes:
    """For a stream of named events."""
    return event({"type": "error", "error": error.body()}, "error")


class Allowance:
    """The bytes that one whole reply may hold. Its choices or items share it."""

    def __init__(self, param: str | None) -> None:
        self._left, self._param = MAX_WHOLE_BYTES, param

    def take(self, size: int) -> None:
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
    """`head`, and a list under `name`. Its entries can run to megabytes, so they come ready written."""
    listed = [piece for entry in entries for piece in (b", ", entry)][1:]
    start = json.dumps({**head, name: []}).removesuffix("]}").encode()
    return whole_response([start, *listed, b"]}"], "application/json")


class StreamedReply(Response):
    """Runs a work that writes the body. The response begins at its first write, even of nothing.

    So an error before that is still a status. A later one is sent as `on_error(error)`. With no `on_error`,
    as for raw audio, or unless `ends_after_error`, the connection is then dropped before the body's end, so
    that the client cannot take a part for the whole. `opening()` is sent first, and `ending()` after a
    work that succeeded. With `keep_alive`, a comment fills each long silence between events.
    """

    def __init__(
        self,
        service: Service,
        work: Callable[[Job, Write], Awaitable[None]],
        media_type: str,
        headers: Mapping[str, str] | None = None,
        *,
        places: int = 1,
        opening: Callable[[], bytes] = bytes,
        ending: Callable[[], bytes] = bytes,
        on_error: Callable[[ApiError], bytes] | None = None,
        ends_after_error: bool = True,
        keep_alive: bool = False,
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **(headers or {})})
        self._service, self._work, self._places = service, work, places
        self._opening, self._ending, self._keep_alive = opening, ending, keep_alive
        self._on_error, self._ends_after_error = on_error, ends_after_error
        self._begun, self._beginning = False, asyncio.Lock()
        self._quiet = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            await self._service.run(self._run, receive, self._places)
            last, ends = self._ending(), True
        except ApiError as error:
            if not self._begun:
                raise
            if self._on_error is None or error.status_code in (HUNG_UP, STALLED):
                return
            last, ends = self._on_error(error), self._ends_after_error
        with suppress(OSError), anyio.move_on_after(self._service.options.stall_seconds):
            await self._write(last, more=not ends)

    async def _run(self, job: Job) -> None:
        def write(piece: bytes) -> Awaitable[None]:
            return job.send(self._write(piece))

        filler = asyncio.create_task(self._fill_silences()) if self._keep_alive else None
        try:
            await self._work(job, write)
        finally:
            if filler:
                filler.cancel()

    async def _write(self, piece: bytes, more: bool = True) -> None:
        if not self._begun:
            async with self._beginning:
                if not self._begun:
                    await self._send(
                        {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                    )
                    self._begun, piece = True, self._opening() + piece
        self._quiet = False
        await self._send({"type": "http.response.body", "body": piece, "more_body": more})

    async def _fill_silences(self) -> None:
        while True:
            self._quiet = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._begun and self._quiet:
                await self._write(b": working\n\n")
