"""Checks a caller's JSON: a schema, tools, or a template's options."""

import io
import json
from collections.abc import Mapping
from typing import Any

from omnihal.runtime.errors import InvalidRequest

LONGEST_JSON = 262_144
"""Characters."""
DEEPEST_JSON = 64


def json_object(name: str, given: str | Mapping[str, Any], longest: int = LONGEST_JSON) -> dict[str, Any]:
    """A copy of plain values, from a dict or its text."""
    too_deep = f"{name} nests more than {DEEPEST_JSON} levels; flatten it"
    try:
        text = given if isinstance(given, str) else _compact(dict(given), longest)
        value = json.loads(text) if len(text) <= longest else None
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # NaN and lone surrogates parse.
    except RecursionError:
        raise InvalidRequest(too_deep) from None
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}") from None
    if len(text) > longest:
        raise InvalidRequest(f"{name} has too many characters; give at most {longest}")
    if not isinstance(value, dict):
        raise InvalidRequest(f"{name} must be a JSON object, such as {{}}")
    if _is_too_deep(value):
        raise InvalidRequest(too_deep)
    return value


def _compact(document: object, longest: int) -> str:
    """It stops once past the limit: a small dict whose parts are shared can spell out to any length."""
    text = io.StringIO()
    for piece in json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).iterencode(
        document
    ):
        text.write(piece)
        if text.tell() > longest:
            break
    return text.getvalue()


def _is_too_deep(document: dict[str, Any]) -> bool:
    level: list[Any] = [document]
    for _ in range(DEEPEST_JSON):
        inside = (value.values() if isinstance(value, dict) else value for value in level)
        if not (level := [each for values in inside for each in values if isinstance(each, dict | list)]):
            return False
    return True
