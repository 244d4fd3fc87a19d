"""Limits on a request's body, applied as it arrives."""

import asyncio
from collections.abc import Callable
from itertools import accumulate
from time import monotonic
from typing import Annotated, TypeVar

from pydantic import Field
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope

from omnihal.server.errors import ApiError

MIB = 2**20
DEFAULT_BYTES = 8 * MIB
MAX_JSON_BYTES = 64 * MIB  # On any route, since it is parsed on the event loop.
MAX_DEPTH = 64
MAX_VALUES = 500_000
MAX_OBJECTS = 30_000  # Each is checked on the event loop, at many times the cost of a number.
MAX_HELD_BYTES = 1024 * MIB
SLOWEST_BYTES_PER_SECOND = 16_384

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""A plain list reports every bad item, which holds up the event loop for seconds."""

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., object])
_LIMITS: dict[object, int] = {}
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def body_limit(size: int) -> Callable[[_Endpoint], _Endpoint]:
    """Put it under `@router.post(...)` to give that route another limit than `DEFAULT_BYTES`."""

    def declare(endpoint: _Endpoint) -> _Endpoint:
        _LIMITS[endpoint] = size
        return endpoint

    return declare


def is_json(headers: Headers) -> bool:
    return "json" in headers.get("content-type", "json").split(";")[0].lower()


class JsonShape:
    """Refuses JSON that would be slow or too deep to parse. It takes the text in any pieces."""

    def __init__(self) -> None:
        self._in_string, self._backslash = False, b""
        self._depth = self._values = self._objects = 0

    def add(self, piece: bytes) -> None:
        if b"\0" in piece:
            raise ApiError(400, "the JSON must be in UTF-8")
        piece = (self._backslash + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        self._in_string ^= len(parts) % 2 == 0
        brackets = outside.translate(None, _NOT_BRACKETS)
        self._values += outside.count(b",") + len(brackets) // 2
        self._objects += brackets.count(b"{")
        if self._values > MAX_VALUES or self._objects > MAX_OBJECTS:
            message = f"the JSON has more than {MAX_VALUES} values or {MAX_OBJECTS} objects; send fewer"
            raise ApiError(413, message, code="too_large")
        depths = list(accumulate((1 if each in b"[{" else -1 for each in brackets), initial=self._depth))
        self._depth = depths[-1]
        if max(depths) > MAX_DEPTH:
            raise ApiError(400, f"the JSON is nested more than {MAX_DEPTH} deep; flatten it")


class HeldBytes:
    """The size of the bodies of all requests in progress."""

    total = 0


class LimitedBody:
    """Stands in for a request's `receive`. The router has chosen the endpoint by its first call."""

    def __init__(self, scope: Scope, receive: Receive, seconds: float, held: HeldBytes) -> None:
        self._scope, self._receive, self._held = scope, receive, held
        self._deadline = monotonic() + seconds
        headers = Headers(scope=scope)
        length = headers.get("content-length", "")
        self._declared = int(length) if length.isdecimal() else 0
        self._shape = JsonShape() if is_json(headers) else None
        self._size, self._complete = 0, False

    async def __call__(self) -> Message:
        if self._complete:
            return await self._receive()
        self._check_size(self._declared)
        left = self._deadline + self._size / SLOWEST_BYTES_PER_SECOND - monotonic()
        try:
            message = await asyncio.wait_for(self._receive(), max(left, 0.001))
        except asyncio.TimeoutError:
            raise ApiError(408, "the body came too slowly", headers={"Connection": "close"}) from None
        piece, self._complete = message.get("body", b""), not message.get("more_body")
        self._size += len(piece)
        self._held.total += len(piece)
        self._check_size(self._size)
        if piece and self._held.total > MAX_HELD_BYTES:
            raise ApiError(429, "the server holds too many large requests; try again", code="queue_full")
        if self._shape:
            self._shape.add(piece)
        return message

    def release(self) -> None:
        self._held.total -= self._size

    def _check_size(self, size: int) -> None:
        limit = _LIMITS.get(self._scope.get("endpoint"), DEFAULT_BYTES)
        if size > (limit := min(limit, MAX_JSON_BYTES) if self._shape else limit):
            raise ApiError(413, f"the body is larger than this route's {limit / MIB:g} MiB", code="too_large")
