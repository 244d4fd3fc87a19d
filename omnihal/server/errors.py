"""OpenAI's error envelope. A route raises `ApiError`, or any error of omnihal, and gets it."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.responses import JSONResponse
from starlette.websockets import WebSocketDisconnect

from omnihal.platforms.errors import Error
from omnihal.runtime.errors import InvalidRequest, OutOfMemory
from omnihal.speech.voices import StoreFault

log = logging.getLogger("omnihal")

HUNG_UP = 499  # Nobody reads it: the status that logs customarily show for a client that left.
FINAL = {"x-should-retry": "false"}
"""The headers of a 409 or a 5xx that OpenAI's clients must not retry."""
_LONGEST_MESSAGE = 2000
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# The library's refusals name what is at fault, mostly as their subject. The first that matches counts.
_AT_FAULT = (
    (r"(?:each of |each |a side of )?(\w+) (?:must|has|is|cannot|nests|names|refers|takes|runs) ", r"\1"),
    (r"each (?:id|value) of (\w+) ", r"\1"),
    (r"unknown (\w+) ['\"]|(cfg_norm|img_cfg_scale) ", r"\1\2"),
    (r".*(?:; leave|takes no|^cloning needs) (\w+)(?: out$|[;,])", r"\1"),
    (r"give \w+ or (\w+), not both", r"\1"),
    (r"the prompt has \d+ tokens and the picture|with guidance ", "size"),
    (r"(image \d+)\b|the (image|prompt)s?\b", r"\1\2"),
    (r"a token id ", "prompt"),
    (r"the text ", "input"),
    (r"the reference |a Base checkpoint ", "ref_audio"),
    (r"(?:decoding |cannot decode )?the recording\b", "file"),
    (r"a voice's name ", "name"),
    (r"a VoiceDesign checkpoint ", "voice"),
    (r"(?:in )?the model's chat template |a message's ", "messages"),
)


class ApiError(HTTPException):
    """An `HTTPException`, since FastAPI lets only those through while it reads a body."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        retry = {"Retry-After": "1"} if status in (429, 503) and headers != FINAL else {}
        super().__init__(status, _printable(message), {**retry, **(headers or {})})
        self.param, self.code = param and _printable(param), code

    def body(self) -> dict[str, Any]:
        """The value of `error`, for a response or for an event in a stream."""
        kind = "server_error" if self.status_code >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status_code, kind)
        return {"message": self.detail, "type": kind, "param": self.param, "code": self.code}

    def response(self) -> JSONResponse:
        return JSONResponse({"error": self.body()}, self.status_code, self.headers)


def as_api_error(error: BaseException) -> ApiError:
    """What a client sees of any failure. One that is not omnihal's own is logged, and not described."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, str(error.detail), headers=error.headers)
    if isinstance(error, RequestValidationError | ValidationError):
        return _schema_error(error)
    if isinstance(error, ClientDisconnect | WebSocketDisconnect):
        return ApiError(HUNG_UP, "the client hung up")
    if isinstance(error, StoreFault):  # The folder is the server's, not the client's.
        log.error("a request failed: %s", error)
        message = "a saved voice could not be read or written; the server's log has the cause"
        return ApiError(500, message, code="voice_store_error")
    if isinstance(error, InvalidRequest):
        fields = (found.expand(field) for start, field in _AT_FAULT if (found := re.match(start, str(error))))
        return ApiError(400, str(error), param=next(fields, None))
    if isinstance(error, Error):
        log.error("a request failed: %s", error)
        if isinstance(error, OutOfMemory):
            return ApiError(500, str(error), code="out_of_memory", headers=FINAL)
        return ApiError(500, str(error), code="engine_error")
    log.error("a request failed", exc_info=error)
    return ApiError(500, "the server failed; its log has the cause", code="internal_error")


@contextmanager
def blaming(fields: Mapping[str, str]) -> Iterator[None]:
    """Within it, a refusal of one of the library's arguments names the route's field for that argument."""
    try:
        yield
    except (InvalidRequest, ApiError) as cause:
        error = as_api_error(cause)
        error.param = error.param and fields.get(error.param, error.param)
        raise error from None


def handle_errors(app: FastAPI) -> None:
    """Whatever these handlers leave is caught by the `Gate`."""

    async def respond(connection: HTTPConnection, error: Exception) -> JSONResponse:
        if type(error) is HTTPException and error.status_code in (404, 405):
            route = f"{connection.scope.get('method')} {connection.scope['path']}"
            message = f"there is no route {route}; /openapi.json lists them"
            error = ApiError(error.status_code, message, headers=error.headers)
        return as_api_error(error).response()

    for kind in (HTTPException, RequestValidationError, Error):
        app.add_exception_handler(kind, respond)


def _schema_error(error: RequestValidationError | ValidationError) -> ApiError:
    problems = error.errors()
    first = problems[0]
    start = 1 if isinstance(error, RequestValidationError) else 0  # Past "body" or "query".
    # Of a union's branches, the one that got furthest is the one that the client meant.
    alike = [each for each in problems if each["loc"][: start + 1] == first["loc"][: start + 1]]
    problem = max(alike, key=lambda each: (len(each["loc"]), [i for i in each["loc"] if type(i) is int]))
    if not (steps := [step for step in problem["loc"][start:] if not _is_branch(step)]):
        if problem["type"] == "value_error":
            return ApiError(400, problem["msg"].removeprefix("Value error, "))
        return ApiError(400, "the body must be a JSON object, sent as Content-Type: application/json")
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    return ApiError(400, f"{param}: {problem['msg'].removeprefix('Value error, ')}", param=param)


def _is_branch(step: str | int) -> bool:
    """Pydantic names a union's branch in a location, by its type."""
    return isinstance(step, str) and bool(re.search(r"^(str|int|float|bool)$|^[A-Z][a-z]|[\[-]", step))


def _printable(text: str) -> str:
    """A message may quote what the client sent, at any length and with lone surrogates."""
    return text[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
