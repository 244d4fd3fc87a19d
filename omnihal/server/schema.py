"""What the speech and image requests share: null is nothing, and a field may come under several names."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from omnihal.server.errors import ApiError


class Schema(BaseModel):
    """Unknown fields are ignored, and null is the same as leaving a field out."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: Any) -> Any:
        return cls.gathered(without_nulls(data)) if isinstance(data, dict) else data

    @classmethod
    def gathered(cls, data: dict[str, Any]) -> dict[str, Any]:
        """With each value under its field's own name."""
        return data


def gather(data: dict[str, Any], others: Iterable[tuple[str, str, object]]) -> dict[str, Any]:
    """Adds to `data` each value that came under another name, given as (that name, its own, the value)."""
    origins: dict[str, str] = {}
    for other, name, value in others:
        if value in (None, ""):
            continue
        if data.get(name, "") not in ("", value):
            raise ApiError(
                400, f"{other} and {origins.get(name, name)} disagree; send one of them", param=other
            )
        data[name], origins[name] = value, other
    return data


def without_nulls(data: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in data.items() if value is not None}
