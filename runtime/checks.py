"""Checks of the values that users pass, with errors that name the argument."""

import numbers
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from omnihal.runtime.errors import InvalidRequest


def shown(value: object) -> str:
    """Short, however large the value."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python does not print such an integer.
        return "a number of thousands of digits"


def integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InvalidRequest(f"{name} must be an integer from {low} to {high}, not {shown(value)}")
    return int(value)


def integers(name: str, values: Sequence[Any], low: int, high: int) -> list[int]:
    """As `integer` for each, and many times quicker for a prompt's thousands."""
    if set(map(type, values)) == {int} and low <= min(values) and max(values) <= high:
        return list(values)
    return [integer(name, value, low, high) for value in values]


def number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= value <= high:  # type: ignore[operator]
        raise InvalidRequest(f"{name} must be a number from {low:g} to {high:g}, not {shown(value)}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidRequest(f"{name} must be True or False, not {shown(value)}")
    return value


def choice(name: str, value: object, options: Collection[str]) -> str:
    """Matches in lower case."""
    if not isinstance(value, str) or value.lower() not in options:
        raise InvalidRequest(f"unknown {name} {shown(value)}; choose from: {', '.join(options)}")
    return value.lower()


def text(name: str, value: object, most: int | None = None) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"{name} must be a string, not {type(value).__name__}")
    if most is not None and len(value) > most:
        raise InvalidRequest(f"{name} has {len(value)} characters; the most is {most}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{name} is not valid Unicode at character {error.start}") from None
    return value


def known_options(options: Mapping[str, object], declared: type) -> None:
    """`declared` is the TypedDict that lists a call's options."""
    known = declared.__annotations__
    if unknown := [name for name in options if name not in known]:
        raise InvalidRequest(f"unknown option {shown(unknown[0])}; choose from: {', '.join(known)}")
