"""Reads a client's JSON with pydantic-core, which bounds its depth and its numbers but not its values."""

import codecs
import re
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json

from omnihal.server.errors import ApiError

MAX_VALUES = 500_000
MAX_OBJECTS = 30_000  # Each is validated on the event loop, at many times the cost of a number.


def count_values(text: bytes, before: int = 0) -> int:
    """An upper bound, since it counts inside strings too. `before` is the count of the earlier pieces."""
    if (values := before + sum(map(text.count, b",[{"))) > MAX_VALUES:
        message = f"the JSON has more than {MAX_VALUES} values, by its commas and brackets; send fewer"
        raise ApiError(413, message, code="too_large")
    return values


def read_json(text: bytes) -> Any:
    count_values(text)
    if len(re.findall(rb'\{\s*["}]', text)) > MAX_OBJECTS:
        raise ApiError(413, f"the JSON has more than {MAX_OBJECTS} objects; send fewer", code="too_large")
    try:
        return from_json(text.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        bounds = "in UTF-8, nested at most 200 deep and with at most 4300 digits in a number"
        raise ApiError(
            400, f"this is not valid JSON ({error}); send it {bounds}", code="invalid_json"
        ) from None


class _JsonRequest(Request):
    async def json(self) -> Any:
        return read_json(await self.body())


class JsonRoute(APIRoute):
    """The `route_class` of every router that takes JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(request: Request) -> Response:
            return await handle(_JsonRequest(request.scope, request.receive))

        return handle_json
