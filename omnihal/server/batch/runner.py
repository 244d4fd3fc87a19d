"""Sends a batch's requests through the application, enough at a time to keep the engine's batch full."""

import asyncio
import base64
import json
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from omnihal.server.app import create_app
from omnihal.server.batch.requests import BatchRequest
from omnihal.server.budget import MAX_HELD_BYTES
from omnihal.server.server import Server

Answer = tuple[int, Any]
"""A status and a body."""

_FULL_OR_RESTARTING = (429, 503)
_POLL_SECONDS = 0.05


async def run_batch(
    server: Server, requests: Iterable[BatchRequest], record: Callable[[BatchRequest, int, Any], None]
) -> None:
    """For a server of one model, which has loaded. Raises if its worker cannot be kept running."""
    app, waiting = create_app(server), deque(requests)
    running: dict[asyncio.Task[Answer], BatchRequest] = {}
    ended: asyncio.Queue[asyncio.Task[Answer]] = asyncio.Queue()
    await _until_ready(server)
    (service,) = server.services
    room = most = min(2 * service.ready.limits.max_batch, service.capacity)
    held = 0
    while waiting or running:
        if not running:
            await _until_ready(server)
        while waiting and len(running) < room and held < MAX_HELD_BYTES // 2:
            task = asyncio.create_task(_post(app, request := waiting.popleft()))
            task.add_done_callback(ended.put_nowait)
            running[task], held = request, held + len(request.body)
        request = running.pop(task := await ended.get())
        (status, body), held = task.result(), held - len(request.body)
        if status in _FULL_OR_RESTARTING:  # It goes again once another has ended.
            waiting.appendleft(request)
            room = max(len(running), 1)
        else:
            record(request, status, body)
            room = min(room + 1, most)


async def _until_ready(server: Server) -> None:
    while server.phase != "ready":
        if server.supervisor.failure:
            raise server.supervisor.failure
        await asyncio.sleep(_POLL_SECONDS)


async def _post(app: ASGIApp, request: BatchRequest) -> Answer:
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": request.body})
    outgoing: list[Message] = []

    async def send(message: Message) -> None:
        outgoing.append(message)

    scope = {"type": "http", "method": "POST", "path": request.url, "query_string": b""}
    await app(scope | {"headers": [(b"content-type", b"application/json")]}, incoming.get, send)
    start, *pieces = outgoing
    headers, body = Headers(raw=start["headers"]), b"".join(piece["body"] for piece in pieces)
    if headers["content-type"] == "application/json":
        return start["status"], json.loads(body)
    return start["status"], {
        "audio": base64.b64encode(body).decode(),
        "media_type": headers["content-type"],
        "sample_rate": int(headers["x-sample-rate"]),
        "finish_reason": headers["x-finish-reason"],
    }
