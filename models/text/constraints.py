"""Checks a caller's JSON schema or regex, and turns it into a grammar."""

import io
import json
import re
from collections.abc import Mapping
from typing import Any

from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.grammars import json_grammar, regex_grammar

LONGEST_REGEX = 32_768
MOST_OPERATORS = 1000
"""Groups and repetitions in one pattern. A run of optional parts costs its square, even in mid-reply."""
LONGEST_SCHEMA = 262_144
"""Characters of JSON."""
DEEPEST_SCHEMA = 64
MOST_PROPERTIES = 5000
"""Different names. Any may end up in one object, which llguidance compiles by recursion, in square time."""
MOST_PATTERNS = 100
"""Of `patternProperties`. llguidance compares each with every other."""
DEEPEST_REFERENCES = 1000
"""llguidance follows references by recursion, and overflows the stack at about twice this depth."""


def read_grammar(json_schema: object, regex: object) -> str | None:
    if json_schema is not None and regex is not None:
        raise InvalidRequest("give json_schema or regex, not both")
    if regex is not None:
        regex = checks.text("regex", regex)
        if not 0 < len(regex) <= LONGEST_REGEX:
            raise InvalidRequest(f"regex must have 1 to {LONGEST_REGEX} characters, not {len(regex)}")
        _check_pattern("regex", regex)
        return regex_grammar(regex)
    if json_schema is None:
        return None
    schema = _document(json_schema)
    _check_shape(schema)
    return json_grammar(schema)


def _check_pattern(name: str, pattern: str) -> None:
    count = sum(map(bool, re.findall(r"\\.|(\(\??|[?*+{])", pattern)))
    if count > MOST_OPERATORS:
        raise InvalidRequest(f"{name} has {count} groups and repetitions; use at most {MOST_OPERATORS}")


def _check_constants(schema: dict[str, Any]) -> None:
    """llguidance reads a number as a float64, and would write the one that it rounds to."""
    listed = schema.get("enum")
    for value in [schema.get("const"), *(listed if isinstance(listed, list) else ())]:
        if isinstance(value, int) and abs(value) > 2**53:
            raise InvalidRequest("json_schema has a const or enum integer beyond 2**53; make it a string")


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
        _compact(schema).encode()  # NaN and lone surrogates parse, and fail here.
    except RecursionError:
        raise _too_deep() from None
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"json_schema is not valid JSON: {error}") from None
    if len(text) > LONGEST_SCHEMA:
        raise InvalidRequest(f"json_schema has too many characters; give at most {LONGEST_SCHEMA}")
    if not isinstance(schema, dict):
        raise InvalidRequest("json_schema must be a JSON object; {} allows any JSON")
    return schema


def _compact(document: object) -> str:
    """It stops once past the limit: a small dict whose parts are shared can spell out to any length."""
    text, encoder = (
        io.StringIO(),
        json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")),
    )
    for piece in encoder.iterencode(document):
        text.write(piece)
        if text.tell() > LONGEST_SCHEMA:
            break
    return text.getvalue()


def _too_deep() -> InvalidRequest:
    return InvalidRequest(f"json_schema nests more than {DEEPEST_SCHEMA} levels; flatten it")


def _check_shape(schema: dict[str, Any]) -> None:
    """A chain of references meets each target once, so the sum of their depths bounds any chain."""
    depths: dict[tuple[int, str], int] = {}  # By the scope that a reference is resolved in, and its text.
    names: set[str] = set()
    patterns: set[str] = set()

    def visit(value: object, depth: int, base: int, scope: int) -> None:
        if not isinstance(value, dict | list):
            return
        if depth > DEEPEST_SCHEMA:
            raise _too_deep()
        if isinstance(value, dict):
            _check_constants(value)
            for listed in (value.get("properties"), value.get("required")):
                if isinstance(listed, dict | list):
                    names.update(name for name in listed if isinstance(name, str))
            if isinstance(listed := value.get("patternProperties"), dict):
                patterns.update(listed)
            if isinstance(pattern := value.get("pattern"), str):
                _check_pattern("a pattern of json_schema", pattern)
            if any(isinstance(value.get(key), str) for key in ("$id", "id")):
                scope = id(value)
            if isinstance(target := value.get("$ref"), str):
                depths[scope, target] = max(depths.get((scope, target), 1), depth - base)
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            visit(child, depth + 1, 2 if depth == 1 and key in ("$defs", "definitions") else base, scope)

    visit(schema, 1, 0, 0)
    if len(names) > MOST_PROPERTIES:
        raise InvalidRequest(f"json_schema names {len(names)} properties; name at most {MOST_PROPERTIES}")
    if len(patterns) > MOST_PATTERNS:
        raise InvalidRequest(
            f"json_schema has {len(patterns)} patternProperties; use at most {MOST_PATTERNS}"
        )
    for pattern in patterns:
        _check_pattern("a pattern of json_schema", pattern)
    if sum(depths.values()) > DEEPEST_REFERENCES:
        raise InvalidRequest(f"json_schema refers to {len(depths)} definitions, too many; use fewer")
