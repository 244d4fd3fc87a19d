"""What every request passes first: the key or the origin, the limits on its size, and its id."""

import hmac
import ipaddress
import re
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnihal.server.bodies import LimitedBody
from omnihal.server.budget import Budget, Share
from omnihal.server.errors import ApiError, as_api_error
from omnihal.server.options import ServerOptions

# Read without a key. Open WebUI sends none for the two audio lists; see `has_key`.
OPEN_PATHS = ("/", "/health", "/ready", "/favicon.ico", "/v1/audio/models", "/v1/audio/voices")
OPEN_FOLDER = "/static/"
KEY_SUBPROTOCOL = "openai-insecure-api-key."  # A browser cannot set a WebSocket's headers.
MAX_HEAD_BYTES = 65_536


def head_too_large() -> ApiError:
    message = f"the request's line and headers are over {MAX_HEAD_BYTES // 1024} KiB; shorten them"
    return ApiError(431, message, code="too_large")


def has_key(connection: HTTPConnection) -> bool:
    """False when the server has a key and the caller gave none. An open route then shows nothing private."""
    return bool(connection.scope["omnihal.has_key"])


def request_id(connection: HTTPConnection) -> str:
    """As in the response's `x-request-id`."""
    return str(connection.scope["omnihal.request_id"])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]").removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class Gate:
    def __init__(self, app: ASGIApp, options: ServerOptions, budget: Budget) -> None:
        self._app, self._options, self._budget = app, options, budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers, started = Headers(scope=scope), False
        given = headers.get("x-request-id", "")
        id = given if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else f"req_{uuid.uuid4().hex}"
        scope["omnihal.request_id"] = id

        async def send_with_id(message: Message) -> None:
            nonlocal started
            started = True
            if message["type"].endswith("http.response.start"):
                MutableHeaders(scope=message)["x-request-id"] = id
            await send(message)

        share = Share(self._budget)
        try:
            _check_head(scope)
            self._check_caller(scope, headers)
            body = LimitedBody(scope, receive, self._options.body_seconds, share)
            await self._app(scope, body if scope["type"] == "http" else receive, send_with_id)
        except Exception as error:
            if started:
                raise
            response = as_api_error(error).response()
            if scope["type"] == "http" or "websocket.http.response" in scope.get("extensions", {}):
                await response(scope, receive, send_with_id)
            else:
                await send({"type": "websocket.close", "code": 1008})
        finally:
            share.release()
        return None

    def _check_caller(self, scope: Scope, headers: Headers) -> None:
        key, reads = self._options.api_key, scope.get("method") in ("GET", "HEAD")
        scope["omnihal.has_key"] = key is None or _brings(key, scope, headers)
        if key is None and not reads and not _is_own_origin(scope, headers):
            message = "a page on another origin may not use a server that has no key; start it with --api-key"
            raise ApiError(403, message, code="origin_not_allowed")
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        if not scope["omnihal.has_key"] and not (
            reads and (path in OPEN_PATHS or path.startswith(OPEN_FOLDER))
        ):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _check_head(scope: Scope) -> None:
    """The parser bounds only a head that comes in several reads."""
    size = len(scope["path"]) + len(scope["query_string"])
    if size + sum(len(name) + len(value) for name, value in scope["headers"]) > MAX_HEAD_BYTES:
        raise head_too_large()


def _brings(key: str, scope: Scope, headers: Headers) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token.strip()] if scheme.lower() == "bearer" else []
    protocols = scope.get("subprotocols", ())
    offered += [each.removeprefix(KEY_SUBPROTOCOL) for each in protocols if each.startswith(KEY_SUBPROTOCOL)]
    return any(hmac.compare_digest(each.encode("latin-1", "replace"), key.encode()) for each in offered)


def _is_own_origin(scope: Scope, headers: Headers) -> bool:
    """A browser always sends its origin on a WebSocket, and with a method that changes things."""
    if "origin" not in headers:
        return True
    host = headers.get("host", "").lower()
    if headers["origin"].lower().partition("://")[2] != host:
        return False
    # A page can also point its own name at the loopback address.
    address = (scope.get("server") or ("",))[0]
    return not is_loopback(address) or is_loopback(re.sub(r":\d+$", "", host))
