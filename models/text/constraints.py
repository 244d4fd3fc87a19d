"""Checks a caller's JSON schema or regex, and turns it into a grammar."""

import json
from collections.abc import Mapping
from typing import Any

from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.grammars import json_grammar, regex_grammar

LONGEST_REGEX = 32_768
LONGEST_SCHEMA = 262_144
"""Characters of JSON."""
DEEPEST_SCHEMA = 64
MOST_KEYS = 2000
"""Of one object. Compiling takes time in the square of an object's properties."""
DEEPEST_REFERENCES = 1000
"""llguidance follows references by recursion, and overflows the stack at about twice this depth."""


def read_grammar(json_schema: object, regex: object) -> str | None:
    if json_schema is not None and regex is not None:
        raise InvalidRequest("give json_schema or regex, not both")
    if regex is not None:
        regex = checks.text("regex", regex)
        if not 0 < len(regex) <= LONGEST_REGEX:
            raise InvalidRequest(f"regex must have 1 to {LONGEST_REGEX} characters, not {len(regex)}")
        return regex_grammar(regex)
    if json_schema is None:
        return None
    schema = _document(json_schema)
    _check_shape(schema)
    return json_grammar(schema)


def _document(given: Any) -> dict[str, Any]:
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        try:
            given = given.model_json_schema()
        except Exception as error:  # It is the caller's code.
            raise InvalidRequest(f"{given.__name__} gives no JSON schema: {error}") from error
    if not isinstance(given, str | Mapping):
        kinds = "a dict, a string of JSON, or a class with model_json_schema"
        raise InvalidRequest(f"json_schema must be {kinds}, not {type(given).__name__}")
    try:
        text = given if isinstance(given, str) else _compact(dict(given))
        schema = json.loads(text) if len(text) <= LONGEST_SCHEMA else None
        _compact(schema).encode()
    except RecursionError:
        raise _too_deep() from None
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"json_schema is not valid JSON: {error}") from None
    if len(text) > LONGEST_SCHEMA:
        raise InvalidRequest(f"json_schema has {len(text)} characters; give at most {LONGEST_SCHEMA}")
    if not isinstance(schema, dict):
        raise InvalidRequest("json_schema must be a JSON object; {} allows any JSON")
    return schema


def _compact(document: object) -> str:
    return json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _too_deep() -> InvalidRequest:
    return InvalidRequest(f"json_schema nests more than {DEEPEST_SCHEMA} levels; flatten it")


def _check_shape(schema: dict[str, Any]) -> None:
    """A chain of references meets each target once, so the sum of their depths bounds any chain."""
    depths: dict[tuple[int, str], int] = {}  # By the scope that a reference is resolved in, and its text.

    def visit(value: object, depth: int, base: int, scope: int) -> None:
        if not isinstance(value, dict | list):
            return
        if depth > DEEPEST_SCHEMA:
            raise _too_deep()
        if isinstance(value, dict):
            if len(value) > MOST_KEYS:
                raise InvalidRequest(
                    f"json_schema has an object of {len(value)} keys; the most is {MOST_KEYS}"
                )
            if any(isinstance(value.get(key), str) for key in ("$id", "id")):
                scope = id(value)
            if isinstance(target := value.get("$ref"), str):
                depths[scope, target] = max(depths.get((scope, target), 1), depth - base)
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            visit(child, depth + 1, 2 if depth == 1 and key in ("$defs", "definitions") else base, scope)

    visit(schema, 1, 0, 0)
    if sum(depths.values()) > DEEPEST_REFERENCES:
        raise InvalidRequest(f"json_schema refers to {len(depths)} definitions, too many; use fewer")
