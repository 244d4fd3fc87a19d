"""What requests' schemas share: null is nothing, and a field may come under several names."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from omnihal.server.errors import ApiError
from omnihal.server.unsupported import Neutral, refuse_unsupported

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""A plain list reports every bad item, which holds up the event loop for seconds."""
Seed = Annotated[
    Annotated[int, Field(ge=-(2**63), lt=2**64)] | None, AfterValidator(lambda n: None if n == -1 else n)
]
"""Clients of llama.cpp and of Stable Diffusion's servers send -1 for a random one."""
Synonym = tuple[str, str, object]
"""The name that a value came under, its field's own name, and the value."""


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


def gather(data: dict[str, Any], others: Iterable[Synonym]) -> dict[str, Any]:
    """Adds to `data` each value that came under another name."""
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


def unnested(data: dict[str, Any], nest: str, names: Mapping[str, str], neutral: Neutral) -> list[Synonym]:
    """The members of the object `data[nest]`. It holds only settings, so an unknown one is refused."""
    if not isinstance(nested := data.get(nest, {}), dict):
        raise ApiError(400, f"{nest} must be an object", param=nest)
    refuse_unsupported(
        nested, {name: neutral.get(name, ()) for name in nested if name not in names}, f"{nest}."
    )
    return [(f"{nest}.{other}", name, nested.get(other)) for other, name in names.items()]


def without_nulls(data: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in data.items() if value is not None}
