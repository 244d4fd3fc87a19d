"""A Ray Serve application's arguments, checked before anything is deployed."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError
from typer import BadParameter

from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.settings import Settings
from omnihal.server.flags import ServerFlags
from omnihal.server.options import ServerOptions

T = TypeVar("T")
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_TEXT = (
    "model_settings",
    "revision",
    "device",
    "rank_address",
    "api_key",
    "voices_dir",
    "allowed_local_media_path",
    "lora",
    "tokenizer",
    "chat_template",
)
_LISTS = ("model", "served_model_name", "allowed_origins", "allowed_media_domain", "voice_alias")


@dataclass(frozen=True)
class Placement:
    """By Ray's names. The resources are for each replica or, with a `rank_address`, for each rank."""

    num_replicas: Annotated[int, Field(ge=1)] = 1
    num_cpus: _Amount = 1
    num_gpus: _Amount = 0
    resources: dict[str, _Amount] | None = None
    rank_address: str | None = None
    """Any on the network that ranks are to use. With it Ray starts them, on any nodes."""

    @property
    def actor_options(self) -> dict[str, Any]:
        return {"num_cpus": self.num_cpus, "num_gpus": self.num_gpus, "resources": self.resources or {}}

    @property
    def bundle(self) -> dict[str, float]:
        amounts = {"CPU": self.num_cpus, "GPU": self.num_gpus, **(self.resources or {})}
        return {name: amount for name, amount in amounts.items() if amount}


@dataclass(frozen=True)
class Prefilling:
    """Further replicas, which read long prompts and think, and send the others their keys and values."""

    prefill_replicas: Annotated[int, Field(ge=0)] = 0
    prefill_resources: dict[str, _Amount] | None = None
    """In place of `resources`, to put them on other nodes."""
    prefill_min_tokens: Annotated[int, Field(ge=1)] = 1024
    prefill_timeout: Annotated[float, Field(gt=0, le=3600)] = 20


@dataclass(frozen=True)
class Arguments:
    models: tuple[str, ...]
    placement: Placement
    settings: Settings
    options: ServerOptions
    prefilling: Prefilling

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Arguments":
        values = {name: _value(name, value) for name, value in given.items() if value is not None}
        known = ["model", "allow_anonymous", *_names(Placement), *_names(Settings), *_names(ServerFlags)]
        known += _names(Prefilling)
        if unknown := sorted(set(values) - set(known)):
            raise InvalidRequest(f"unknown argument {unknown[0]!r}; choose from: {', '.join(known)}")
        if not given.get("model"):
            raise InvalidRequest(
                "give the argument model: a folder that every node has, or a Hugging Face id"
            )
        # An empty path is the current folder.
        if empty := [name for name in (*_TEXT, "served_model_name") if given.get(name) == ""]:
            raise InvalidRequest(f"{empty[0]} is empty; give it a value, or leave it out")
        flags = _record(ServerFlags, values)
        checks.integer("max_queued_requests", flags.max_queued_requests, 0, 4096)
        try:
            options = replace(flags.options(), may_sleep=False)
        except BadParameter as error:
            name = str(error.param_hint).removeprefix("--").replace("-", "_")
            raise InvalidRequest(f"{name}: {error.message}") from None
        # From a config file, Ray listens on every address, and the deploying shell's variables are not seen.
        allows_anonymous = checks.flag("allow_anonymous", values.get("allow_anonymous", False))
        options = replace(options, loopback_only=options.api_key is None and not allows_anonymous)
        settings = Settings.parse(**{name: values.get(name) for name in _names(Settings)})
        placement, ranks = _record(Placement, values), settings.ranks
        if settings.launched:
            raise InvalidRequest("launched is for torchrun; give rank_address, for Ray to start the ranks")
        if placement.rank_address:
            if ranks == 1 or placement.num_gpus > 1 or not placement.bundle:
                raise InvalidRequest(
                    "with rank_address, each of several ranks is placed alone; set tensor_parallel or the "
                    "like, and give num_cpus, and num_gpus of at most 1, for one rank"
                )
            settings = replace(settings, launched=True)
        elif ranks > 1 and 0 < placement.num_gpus < ranks:
            raise InvalidRequest(f"each replica has {ranks} ranks, with a GPU each; set num_gpus={ranks}")
        models = values["model"] if isinstance(values["model"], list | tuple) else [values["model"]]
        named = tuple(checks.text("model", os.fspath(x) if isinstance(x, os.PathLike) else x) for x in models)
        prefilling = _record(Prefilling, values)
        if not prefilling.prefill_replicas and (idle := [n for n in _names(Prefilling)[1:] if n in values]):
            raise InvalidRequest(f"{idle[0]} is for prefill replicas; set prefill_replicas too")
        return Arguments(named, placement, settings, options, prefilling)

    @property
    def for_prefill(self) -> "Arguments":
        resources = self.prefilling.prefill_resources or self.placement.resources
        placement = replace(
            self.placement, num_replicas=self.prefilling.prefill_replicas, resources=resources
        )
        return replace(self, placement=placement)


def _value(name: str, value: Any) -> Any:
    """`serve run` gives every value as a string."""
    if name == "model_settings" and isinstance(value, Mapping):
        return json.dumps(value, default=os.fspath)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and name in _LISTS and not value.startswith("["):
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
