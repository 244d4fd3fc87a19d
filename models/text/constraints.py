"""Checks a caller's JSON schema, regex or grammar, and turns it into llguidance's grammar."""

import math
import re
from collections.abc import Mapping
from typing import Any

from omnihal.models.protocols.text import CONSTRAINTS
from omnihal.models.text.json_values import json_object
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.stages.autoregressive.grammars import custom_grammar, json_grammar, regex_grammar

LONGEST_REGEX = 32_768
MOST_OPERATORS = 1000
"""Groups and repetitions in one pattern. A run of optional parts costs its square, even in mid-reply."""
MOST_PROPERTIES = 5000
"""Different names. Any may end up in one object, which llguidance compiles by recursion, in square time."""
MOST_PATTERNS = 100
"""Of `patternProperties`. llguidance compares each with every other."""
DEEPEST_REFERENCES = 1000
"""llguidance follows references by recursion, and overflows the stack at about twice this depth."""
_LARGEST_EXACT = 2**53
"""llguidance reads a schema's numbers as float64, which holds every integer up to this one."""
_BOUNDS = {
    "minimum": math.inf,
    "exclusiveMinimum": math.inf,
    "maximum": -math.inf,
    "exclusiveMaximum": -math.inf,
}
"""By keyword, the direction in which that bound allows less."""
_KEYWORDS = """
    type enum const $ref allOf anyOf oneOf not if properties patternProperties additionalProperties required
    propertyNames minProperties maxProperties dependentRequired dependentSchemas items prefixItems contains
    minItems maxItems uniqueItems pattern format minLength maxLength multipleOf minimum maximum
    exclusiveMinimum exclusiveMaximum
"""
_ANNOTATIONS = "$schema $id $comment $defs definitions title description default examples x-guidance"


def read_grammar(
    json_schema: object, regex: object, grammar: object = None, cache_salt: bytes = b""
) -> str | None:
    given = [
        name
        for name, value in zip(CONSTRAINTS, (json_schema, regex, grammar), strict=True)
        if value is not None
    ]
    if len(given) > 1:
        raise InvalidRequest(f"give {given[0]} or {given[1]}, not both")
    if regex is not None:
        return regex_grammar(_read_pattern("regex", regex), cache_salt)
    if grammar is not None:
        return custom_grammar(_read_pattern("grammar", grammar), cache_salt)
    return None if json_schema is None else json_grammar(read_schema(json_schema), cache_salt)


def read_schema(given: object) -> dict[str, Any]:
    """A checked copy."""
    schema = _unwrapped(_document(given))
    _check_shape(schema)
    return schema


def _read_pattern(name: str, given: object) -> str:
    pattern = checks.text(name, given)
    if not 0 < len(pattern) <= LONGEST_REGEX:
        raise InvalidRequest(f"{name} must have 1 to {LONGEST_REGEX} characters, not {len(pattern)}")
    _check_pattern(name, pattern)
    return pattern


def _check_pattern(name: str, pattern: str) -> None:
    count = sum(map(bool, re.findall(r"\\.|(\(\??|[?*+{])", pattern)))
    if count > MOST_OPERATORS:
        raise InvalidRequest(f"{name} has {count} groups and repetitions; use at most {MOST_OPERATORS}")


def _unwrapped(document: dict[str, Any]) -> dict[str, Any]:
    """The schema inside OpenAI's wrappers. llguidance ignores keys that it does not know."""
    if document.get("type") == "json_schema":
        inner = document.get("json_schema")
        document = inner if isinstance(inner, dict) else {k: v for k, v in document.items() if k != "type"}
    while document.keys().isdisjoint(_KEYWORDS.split()):
        if isinstance(document.get("schema"), dict):
            document = document["schema"]
        elif unknown := [key for key in document if key not in _ANNOTATIONS.split()]:
            raise InvalidRequest(
                f"json_schema has the key {checks.shown(unknown[0])} and no keyword of JSON Schema, so it "
                'would allow any JSON; write it as {"type": "object", "properties": {...}}'
            )
        else:
            break
    return document


def _check_constants(values: list[Any]) -> None:
    """llguidance would write the float64 that a large integer rounds to."""
    while values:
        if isinstance(value := values.pop(), dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > _LARGEST_EXACT:
            raise InvalidRequest("json_schema has a const or enum integer beyond 2**53; make it a string")


def _round_bounds_inwards(schema: dict[str, Any]) -> None:
    """Rounded to the nearest float64, a large bound could let through an integer that is outside it."""
    for keyword, inwards in _BOUNDS.items():
        if not isinstance(bound := schema.get(keyword), int) or not _LARGEST_EXACT <= abs(bound) < 2**1023:
            continue
        # llguidance cannot negate the least int64, which is a common bound.
        if keyword.startswith("exclusive") or float(bound) != bound or bound == -(2**63):
            schema[keyword] = int(math.nextafter(float(bound), inwards))


def _document(given: Any) -> dict[str, Any]:
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        try:
            given = given.model_json_schema()
        except Exception as error:  # It is the caller's code.
            raise InvalidRequest(f"{given.__name__} gives no JSON schema: {error}") from error
    if not isinstance(given, str | Mapping):
        kinds = "a dict, a string of JSON, or a class with model_json_schema"
        raise InvalidRequest(f"json_schema must be {kinds}, not {type(given).__name__}")
    return json_object("json_schema", given)


def _check_shape(schema: dict[str, Any]) -> None:
    """A chain of references meets each target once, so the sum of their depths bounds any chain."""
    depths: dict[tuple[int, str], int] = {}  # By the scope that a reference is resolved in, and its text.
    names: set[str] = set()
    patterns: set[str] = set()

    def visit(value: object, depth: int, base: int, scope: int) -> None:
        if not isinstance(value, dict | list):
            return
        if isinstance(value, dict):
            _check_constants([value.get("const"), value.get("enum")])
            _round_bounds_inwards(value)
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
