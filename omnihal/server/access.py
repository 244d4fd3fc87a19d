"""Who may call what. A server with a key asks for it. One without keeps out the pages of other sites."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Collection
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import Scope

from omnihal.server.errors import ApiError

KEY_SUBPROTOCOL = "openai-insecure-api-key."  # A browser cannot set a WebSocket's headers.

_PROBES = ("/health", "/ready")
# Anyone may read these. Open WebUI sends no key for the two audio lists.
_OPEN_PATHS = ("/", *_PROBES, "/favicon.ico", "/v1/audio/models", "/v1/audio/voices")
_OPEN_FOLDER = "/static/"
# With no key, these may also be read under a foreign host name, as a program behind a proxy does.
_PROXIED_PATHS = ("/v1/models", "/metrics", "/is_sleeping", "/openapi.json")
_CONTAINERS_HOST = ("host.docker.internal", "host.containers.internal")
_PRIVATE_DOMAINS = (".local", ".internal", ".home.arpa", ".svc")


def is_trusted(connection: HTTPConnection) -> bool:
    """False for a caller that reached an open route as a stranger. It is shown no saved voice and no path."""
    return bool(connection.scope["omnihal.trusted"])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]").removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def check_caller(scope: Scope, key: str | None, origins: Collection[str] = ()) -> None:
    """Raises 401 or 403, or else settles `is_trusted`. A page from one of `origins` still needs the key."""
    headers, reads = Headers(scope=scope), scope.get("method") in ("GET", "HEAD")
    if key is None:
        invited = "origin" in headers and ("*" in origins or headers["origin"] in origins)
        trusted = invited or _is_no_foreign_page(scope, headers, reads)
    else:
        trusted = _brings(key, scope, headers)
    scope["omnihal.trusted"] = trusted
    path = _path(scope)
    if trusted or (reads and (path in _OPEN_PATHS or path.startswith(_OPEN_FOLDER))):
        return
    if key is not None:
        message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
        raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
    if "origin" in headers or path not in _PROXIED_PATHS:
        message = (
            "a server that has no key does not give this to another origin or host name; "
            "call it by its IP address, or start it with --api-key or --allowed-origins"
        )
        raise ApiError(403, message, code="origin_not_allowed")


def check_address(scope: Scope) -> None:
    """Raises 403 for a connection to any address but loopback, unless it is a probe's."""
    if not is_loopback(_address(scope)) and _path(scope) not in _PROBES:
        message = (
            "this cluster has no key, so it answers only on loopback; give it the argument api_key, "
            "or allow_anonymous to serve anyone who can reach it"
        )
        raise ApiError(403, message, code="key_required")


def _address(scope: Scope) -> str:
    """The one that the request came to."""
    return str((scope.get("server") or ("",))[0])


def _path(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")) or "/")


def _brings(key: str, scope: Scope, headers: Headers) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token.strip()] if scheme.lower() == "bearer" else []
    protocols = scope.get("subprotocols", ())
    named = [each.removeprefix(KEY_SUBPROTOCOL) for each in protocols if each.startswith(KEY_SUBPROTOCOL)]
    offered += [*named, *map(unquote, named)]  # A subprotocol cannot hold the "/" and "=" of a key in base64.
    return any(hmac.compare_digest(each.encode("latin-1", "replace"), key.encode()) for each in offered)


def _is_no_foreign_page(scope: Scope, headers: Headers, reads: bool) -> bool:
    """A browser sends its page's origin with every request but a GET or HEAD of that same origin.

    A site can point its own name at this server's address, so the name in `Host` counts too.
    """
    host, origin = headers.get("host", "").lower(), headers.get("origin")
    if origin is None and not reads:
        return True
    if origin is not None and origin.lower().partition("://")[2] != host:
        return False
    return _is_own_name(re.sub(r":\d+$", "", host), _address(scope))


def _is_own_name(name: str, address: str) -> bool:
    """One that no outside site can have."""
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        on_this_machine = is_loopback(name) or name in ("", socket.gethostname().lower(), *_CONTAINERS_HOST)
        on_this_network = "." not in name or name.endswith(_PRIVATE_DOMAINS)
        return on_this_machine or (on_this_network and not is_loopback(address))
    return True
