"""Reads a batch's input, in OpenAI's format: a request on each line."""

import hashlib
import json
import reprlib
from dataclasses import dataclass
from typing import Any

from omnihal.runtime.errors import InvalidRequest
from omnihal.server.errors import ApiError
from omnihal.server.json_input import read_json

ID_PREFIX, ID_DIGITS = "batch_req_", 40
URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/audio/speech",
    "/v1/images/generations",
    "/v1/images/edits",
)
_SHAPE = '{"custom_id": "1", "url": "/v1/chat/completions", "body": {...}}'


@dataclass(frozen=True)
class BatchRequest:
    id: str
    """A digest of the model and the request, by which a later run knows its answer."""
    custom_id: str | int
    url: str
    body: bytes


def read_requests(text: str, source: str, model: object) -> list[BatchRequest]:
    """`model` is any JSON that tells this model from another. A body's fields are the route's to check."""
    requests: list[BatchRequest] = []
    lines: dict[str | int, int] = {}
    for number, line in enumerate(text.split("\n"), 1):  # `splitlines` would also split at U+2028.
        if not (line := line.lstrip("\ufeff").strip()):  # Files that were joined have a mark each.
            continue
        try:
            request = _request(read_json(line.encode()), model)
            if (first := lines.setdefault(request.custom_id, number)) != number:
                raise InvalidRequest(f"line {first} has the same custom_id; give each its own")
        except InvalidRequest as error:
            raise InvalidRequest(f"{source}, line {number}: {error}") from None
        except ApiError as error:
            cause = error.detail.replace(" at line 1 column", " at byte").partition("; send")[0]
            raise InvalidRequest(f"{source}, line {number}: {cause}; write one request a line") from None
        requests.append(request)
    if not requests:
        raise InvalidRequest(f"{source} holds no request; write one a line, as in {_SHAPE}")
    return requests


def _request(line: Any, model: object) -> BatchRequest:
    if not isinstance(line, dict) or not isinstance(body := line.get("body"), dict):
        raise InvalidRequest(f"write one request a line, as in {_SHAPE}")
    custom_id, url = line.get("custom_id", ""), line.get("url")
    if type(custom_id) not in (str, int) or custom_id == "":
        raise InvalidRequest("custom_id must be a string that names the request")
    if url not in URLS:
        raise InvalidRequest(f"url is {reprlib.repr(url)}; choose from: {', '.join(URLS)}")
    if str(line.get("method") or "POST").upper() != "POST":
        raise InvalidRequest("method must be POST, or left out")
    for name in ("stream", "stream_format"):
        if body.get(name):
            raise InvalidRequest(f"a batch cannot stream; leave {name} out")
    digest = hashlib.sha256(json.dumps([model, custom_id, url, body], sort_keys=True).encode()).hexdigest()
    whole = json.dumps(body | {"stream": False}, ensure_ascii=False)  # Speech as pcm streams by default.
    return BatchRequest(ID_PREFIX + digest[:ID_DIGITS], custom_id, url, whole.encode())
