"""Limits on a request's body, applied as it arrives: its size, its pace, and the memory of all bodies.

Starlette's own limit on size answers in plain text, where OpenAI's clients expect the error envelope.
"""

from collections.abc import Callable
from time import monotonic
from typing import TypeVar

import anyio
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope

from omnihal.server.budget import MIB, Share
from omnihal.server.errors import ApiError
from omnihal.server.json_input import count_values
from omnihal.server.turnstile import Turnstile

DEFAULT_BYTES = 8 * MIB
MAX_JSON_BYTES = 64 * MIB  # On any route, since it is parsed on the event loop.
SLOWEST_BYTES_PER_SECOND = 16_384
VALUE_BYTES = 64  # What a JSON value may take once it is parsed, beyond its text.

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., object])
_LIMITS: dict[object, int] = {}


def body_limit(size: int) -> Callable[[_Endpoint], _Endpoint]:
    """Put it under `@router.post(...)` to give that route another limit than `DEFAULT_BYTES`."""

    def declare(endpoint: _Endpoint) -> _Endpoint:
        _LIMITS[endpoint] = size
        return endpoint

    return declare


def is_json(headers: Headers) -> bool:
    return "json" in headers.get("content-type", "json").split(";")[0].lower()


class LimitedBody:
    """Stands in for a request's `receive`. The router has chosen the endpoint by its first call.

    The sender may fall `seconds` behind the slowest pace. A quick start earns it no more than that.
    A whole body passes the `turnstile` before it is parsed.
    """

    def __init__(
        self, scope: Scope, receive: Receive, seconds: float, share: Share, turnstile: Turnstile
    ) -> None:
        self._scope, self._receive, self._share, self._turnstile = scope, receive, share, turnstile
        self._seconds = self._left = seconds
        headers = Headers(scope=scope)
        length = headers.get("content-length", "")
        self._declared = int(length) if length.isdecimal() else 0
        self._is_json, self._complete = is_json(headers), False
        self._size = self._values = 0

    async def __call__(self) -> Message:
        if self._complete:
            return await self._receive()
        self._check_size(self._declared)
        message = await self._in_time()
        piece, self._complete = message.get("body", b""), not message.get("more_body")
        self._size += len(piece)
        self._check_size(self._size)
        if self._is_json:
            self._values = count_values(piece, self._values)
        self._share.resize(self._size + self._values * VALUE_BYTES)
        if self._complete:
            await self._turnstile.enter()
        return message

    async def _in_time(self) -> Message:
        start = monotonic()
        try:
            with anyio.fail_after(max(self._left, 0.001)):
                message = await self._receive()
        except TimeoutError:
            pace = f"{self._seconds:g} s behind {SLOWEST_BYTES_PER_SECOND // 1024} KiB a second"
            raise ApiError(408, f"the body fell {pace}", headers={"Connection": "close"}) from None
        earned = len(message.get("body", b"")) / SLOWEST_BYTES_PER_SECOND
        self._left = min(self._left - (monotonic() - start) + earned, self._seconds)
        return message

    def _check_size(self, size: int) -> None:
        limit = _LIMITS.get(self._scope.get("endpoint"), DEFAULT_BYTES)
        if size > (limit := min(limit, MAX_JSON_BYTES) if self._is_json else limit):
            raise ApiError(413, f"the body is larger than this route's {limit / MIB:g} MiB", code="too_large")
