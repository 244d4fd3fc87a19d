"""Rewrites a tool's `parameters` for llguidance, which refuses some of what generators of schemas write.

Whatever follows the rewritten schema also follows the original.
"""

import re
from collections.abc import Mapping
from typing import Any

from omnihal.models.text.constraints import read_schema
from omnihal.runtime.errors import InvalidRequest

_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
"""Those that llguidance knows."""
_VALUES = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ADMIT_MORE = "additionalProperties patternProperties minProperties $ref allOf anyOf oneOf"
_LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")


def arguments_schema(parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    schema = read_schema(parameters or {"properties": {}})
    if schema.setdefault("type", "object") != "object":
        raise InvalidRequest('json_schema must have the type "object"')
    named, needed = schema.get("properties"), schema.get("required", [])
    names_all = isinstance(named, dict) and _are_names(needed) and named.keys() >= set(needed)
    if names_all and schema.keys().isdisjoint(_ADMIT_MORE.split()):  # A function takes only what it names.
        schema["additionalProperties"] = False
    return dict(_rewritten(schema))


def _rewritten(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_rewritten(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            kept[key] = {name: _rewritten(each) for name, each in value.items()}
        elif not _is_idle(key, value):
            kept[key] = value if key in _VALUES else _rewritten(value)
    if "discriminator" in kept and "oneOf" in kept and "anyOf" not in kept:  # No two branches overlap.
        kept["anyOf"] = kept.pop("oneOf")
    if isinstance(branches := kept.get("anyOf"), list):
        kept["anyOf"] = [each for each in branches if not _cannot_be_written(each)] or branches
    return kept


def _is_idle(key: str, value: object) -> bool:
    """Whether it rules no value out."""
    return (
        (key == "format" and value not in _FORMATS)
        or (key == "uniqueItems" and value is False)
        or (key == "propertyNames" and value == {"type": "string"})
    )


def _cannot_be_written(branch: object) -> bool:
    """Zod's `undefined`, or a pattern that looks around, as in the string form of Pydantic's `Decimal`."""
    pattern = branch.get("pattern") if isinstance(branch, dict) else None
    return branch == {"not": {}} or (isinstance(pattern, str) and bool(_LOOK_AROUND.search(pattern)))


def _are_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)
