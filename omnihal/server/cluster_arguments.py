"""A Ray Serve application's arguments, checked before anything is deployed."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError
from typer import BadParameter

from omnihal.cli.serve import ServerFlags
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.settings import Settings
from omnihal.server.options import ServerOptions

T = TypeVar("T")
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_TEXT = ("model", "device", "api_key", "served_model_name", "voices_dir", "allowed_local_media_path", "lora")
_LISTS = ("allowed_media_domain", "voice_alias")


@dataclass(frozen=True)
class Placement:
    """By Ray's names. All but the first are for each replica."""

    num_replicas: Annotated[int, Field(ge=1)] = 1
    num_cpus: _Amount = 1
    num_gpus: _Amount = 0
    resources: dict[str, _Amount] | None = None


@dataclass(frozen=True)
class Arguments:
    model: str
    placement: Placement
    settings: Settings
    options: ServerOptions

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Arguments":
        values = {name: _value(name, value) for name, value in given.items() if value is not None}
        known = ["model", *_names(Placement), *_names(Settings), *_names(ServerFlags)]
        if unknown := sorted(set(values) - set(known)):
            raise InvalidRequest(f"unknown argument {unknown[0]!r}; choose from: {', '.join(known)}")
        if not values.get("model"):
            raise InvalidRequest(
                "give the argument model: a folder that every node has, or a Hugging Face id"
            )
        values.setdefault("api_key", os.environ.get("OMNIHAL_API_KEY") or None)
        flags = _record(ServerFlags, values)
        checks.integer("max_queued_requests", flags.max_queued_requests, 0, 4096)
        try:
            options = replace(flags.options(), may_sleep=False)
        except BadParameter as error:
            name = str(error.param_hint).removeprefix("--").replace("-", "_")
            raise InvalidRequest(f"{name}: {error.message}") from None
        settings = Settings.parse(**{name: values.get(name) for name in _names(Settings)})
        placement, ranks = _record(Placement, values), settings.tensor_parallel * settings.cfg_parallel
        if ranks > 1 and 0 < placement.num_gpus < ranks:
            raise InvalidRequest(f"each replica has {ranks} ranks, with a GPU each; set num_gpus={ranks}")
        return Arguments(checks.text("model", values["model"]), placement, settings, options)


def _value(name: str, value: Any) -> Any:
    """`serve run` gives every value as a string."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and name in _LISTS:
        return value.split(",")
    if isinstance(value, str) and name not in _TEXT:
        with suppress(ValueError):
            return json.loads(value.lower() if value in ("True", "False") else value)
    return value


def _names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]


def _record(kind: type[T], values: Mapping[str, Any]) -> T:
    try:
        return TypeAdapter(kind).validate_python(
            {name: values[name] for name in _names(kind) if name in values}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise InvalidRequest(f"{problem['loc'][0]}: {problem['msg']}") from None
