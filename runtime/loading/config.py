"""Typed reading of a checkpoint's JSON, with errors that name the file and the key."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.loading.checkpoint import Checkpoint


@dataclass(frozen=True)
class Config:
    """A key that is null counts as absent."""

    values: Mapping[str, Any]
    file: str
    prefix: str = ""

    @staticmethod
    def read(checkpoint: Checkpoint, file: str, optional: bool = False) -> "Config":
        return Config(checkpoint.json(file, optional), file)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def refuse(self, key: str, why: str) -> NoReturn:
        raise CheckpointError(
            f"{self.file} has {self.prefix}{key} = {reprlib.repr(self.values.get(key))}, {why}"
        )

    def only(self, key: str, *supported: object) -> None:
        """Refuses a feature by name, unless it is absent or has a supported value."""
        if self.has(key) and self.values[key] not in supported:
            self.refuse(key, "which omnihal does not implement")

    def _get(self, key: str, default: Any, kinds: tuple[type, ...], what: str) -> Any:
        if not self.has(key):
            if default is None:
                raise CheckpointError(f"{self.file} lacks {self.prefix}{key}")
            return default
        if type(self.values[key]) not in kinds:
            self.refuse(key, f"which is not {what}")
        return self.values[key]

    def integer(self, key: str, default: int | None = None, low: int = 1, below: int = 2**31) -> int:
        value: int = self._get(key, default, (int,), "an integer")
        if not low <= value < below:
            self.refuse(key, f"which is not from {low} to {below - 1}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default, (int, float), "a number")
        if not 0 <= value < 1e30:
            self.refuse(key, "which is not from 0 to 1e30")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := self.number(key, default)):
            self.refuse(key, "which is not above 0")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, (bool,), "true or false"))

    def string(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, (str,), "a string"))

    def integers(self, key: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """A list of integers, or one alone."""
        value = self._get(key, default, (list, int), "a list of integers")
        items = (value,) if isinstance(value, int) else tuple(value)
        if not all(type(item) is int and 0 <= item < 2**31 for item in items):
            self.refuse(key, f"which is not a list of integers from 0 to {2**31 - 1}")
        return items

    def section(self, key: str, optional: bool = False) -> "Config":
        return Config(
            self._get(key, {} if optional else None, (dict,), "an object"), self.file, f"{self.prefix}{key}."
        )
