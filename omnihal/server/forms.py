"""A multipart form as the JSON object that says the same."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from starlette.datastructures import FormData

from omnihal.server.errors import ApiError

_LONGEST_VALUE = 1000  # Of those that are read as JSON.
_LONGEST_NAME = 200  # No field's is as long.
_DEEPEST = 4


def read_form(form: FormData, texts: Collection[str]) -> dict[str, Any]:
    """`a[b]` is a member, and `a[]`, `a[0]` or a repeated `a` an item. Fields in `texts` stay strings."""
    data: dict[str, Any] = {}
    items = [(name, given) for name, given in form.multi_items() if len(name) <= _LONGEST_NAME]
    for name, given in sorted(items, key=lambda item: _indices(item[0])):
        steps = re.split(r"[\[\]]", name, maxsplit=2 * _DEEPEST)
        keys = [step for step in steps if step and not step.isdecimal()]
        if not keys or given == "":
            continue
        within = data
        for key in keys[:-1]:
            if not isinstance(within := within.setdefault(key, {}), dict):
                raise ApiError(400, f"{keys[0]} is given both whole and in parts", param=keys[0])
        value = given if keys[0] in texts or not isinstance(given, str) else _typed(given)
        if (before := within.get(keys[-1])) is not None:
            value = [*before, value] if isinstance(before, list) else [before, value]
        within[keys[-1]] = value
    return data


def _indices(name: str) -> list[int]:
    return [int(index) for index in re.findall(r"\[(\d{1,9})\]", name)]


def _typed(text: str) -> object:
    if len(text) <= _LONGEST_VALUE:
        with suppress(ValueError, RecursionError):
            return json.loads(text.lower() if text in ("True", "False") else text)
    return text
