"""What every request passes first: the key or the origin, the limits on its size, its id, and the log."""

import re
import uuid
from time import monotonic

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnihal.server import access_log
from omnihal.server.access import check_address, check_caller
from omnihal.server.bodies import LimitedBody
from omnihal.server.budget import Budget, Share
from omnihal.server.errors import HUNG_UP, ApiError, as_api_error
from omnihal.server.options import ServerOptions
from omnihal.server.turnstile import Turnstile

MAX_HEAD_BYTES = 65_536


def request_id(connection: HTTPConnection) -> str:
    """As in the response's `x-request-id`."""
    return str(connection.scope["omnihal.request_id"])


class Gate:
    def __init__(self, app: ASGIApp, options: ServerOptions, budget: Budget, burst: int) -> None:
        """`burst` requests are routed in a round of the event loop, and as many bodies are parsed."""
        self._app, self._options, self._budget = app, options, budget
        self._heads, self._bodies = Turnstile(burst), Turnstile(burst)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers, status, start = Headers(scope=scope), 0, monotonic()
        given = headers.get("x-request-id", "")
        id = given if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else f"req_{uuid.uuid4().hex}"
        scope["omnihal.request_id"] = id

        async def send_with_id(message: Message) -> None:
            nonlocal status
            status = status or message.get("status", 101 if message["type"] == "websocket.accept" else 403)
            if message["type"].endswith("http.response.start"):
                MutableHeaders(scope=message)["x-request-id"] = id
            await send(message)

        share = Share(self._budget)
        try:
            _check_head(scope)
            if self._options.loopback_only:
                check_address(scope)
            check_caller(scope, self._options.api_key, self._options.allowed_origins)
            if scope.get("method") == "POST":  # A probe does not wait.
                await self._heads.enter()
            body = LimitedBody(scope, receive, self._options.body_seconds, share, self._bodies)
            await self._app(scope, body if scope["type"] == "http" else receive, send_with_id)
        except Exception as error:
            if status:
                raise
            response = as_api_error(error).response()
            if scope["type"] == "http" or "websocket.http.response" in scope.get("extensions", {}):
                await response(scope, receive, send_with_id)
            else:
                await send_with_id({"type": "websocket.close", "code": 1008})
        finally:
            share.release()
            access_log.record(scope, id, status or HUNG_UP, monotonic() - start)
        return None


def _check_head(scope: Scope) -> None:
    size = len(scope["path"]) + len(scope["query_string"])
    if size + sum(len(name) + len(value) for name, value in scope["headers"]) > MAX_HEAD_BYTES:
        message = f"the request's line and headers are over {MAX_HEAD_BYTES // 1024} KiB; shorten them"
        raise ApiError(431, message, code="too_large")
