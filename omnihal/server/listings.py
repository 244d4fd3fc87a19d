"""The models that a server is asked for, and which flags hold for which."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omnihal.models.families import find_checkpoint, processor_class
from omnihal.models.protocols import Writes
from omnihal.plan import Plan
from omnihal.platforms.errors import Error
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.settings import SPLITS, Settings, json_object
from omnihal.server.options import ServerOptions

_OF_THE_WORKER = (
    *("device", "simulate", "worker", "threads", "compile", "overlap", "memory_fraction", "voices_dir"),
    *(*SPLITS, "pipeline_layers", "launched", "rank_timeout"),
)
_OF_EVERY_MODEL = (
    *("dtype", "graphs", "kernels", "strict", "prefix_cache", "max_batch", "prefill_chunk", "random_weights"),
)
"""Any other setting suits only one checkpoint."""
_NAMES = "served_model_name"


@dataclass(frozen=True)
class Listing:
    plan: Plan
    names: tuple[str, ...] = ()
    """For requests. With none, it goes by what it was loaded by."""


def make_listings(models: Sequence[str], settings: Settings, options: ServerOptions) -> list[Listing]:
    """Among several models, a setting that suits only one is the text model's. No weights are read."""
    own = _own_settings(models, options.model_settings)
    if len(models) == 1:
        return [_listing(models[0], settings, options.model_names, own[models[0]])]
    if settings.ranks > 1:
        raise InvalidRequest("several models share one device; give a model with ranks a server of its own")
    shared = Settings(**{name: getattr(settings, name) for name in (*_OF_THE_WORKER, *_OF_EVERY_MODEL)})
    particular = [name for name, value in vars(settings).items() if value != getattr(shared, name)]
    particular += [_NAMES] * bool(options.model_names)
    writer = _only_writer(models, shared, own, particular[0]) if particular else None
    listings = []
    for model in models:
        base, names = (settings, options.model_names) if model == writer else (shared, ())
        try:
            listings.append(_listing(model, base, names, own[model]))
        except Error as error:
            raise type(error)(str(error) if model in str(error) else f"{model}: {error}") from error
    return listings


def _own_settings(models: Sequence[str], given: Mapping[str, Any] | str | None) -> dict[str, dict[str, Any]]:
    if twice := [model for model in models if models.count(model) > 1]:
        raise InvalidRequest(f"{twice[0]} is named twice; name each model once")
    own: dict[str, dict[str, Any]] = {model: {} for model in models}
    for model, values in json_object("model_settings", given or {}).items():
        if model not in own:
            raise InvalidRequest(f"model_settings names {model!r}, and the models are: {', '.join(models)}")
        own[model] = {name.replace("-", "_"): value for name, value in json_object(model, values).items()}
        if common := [name for name in own[model] if name in _OF_THE_WORKER]:
            raise InvalidRequest(
                f"{common[0]} holds for all of a server's models; set it outside model_settings"
            )
    return own


def _only_writer(
    models: Sequence[str], shared: Settings, own: Mapping[str, Mapping[str, Any]], setting: str
) -> str:
    def writes(model: str) -> bool:
        random = own[model].get("random_weights", shared.random_weights)
        return Writes in processor_class(find_checkpoint(model, random, own[model].get("revision"))).__mro__

    if len(writers := list(filter(writes, models))) != 1:
        raise InvalidRequest(
            f"{setting} suits one model, and {len(writers) or 'none'} of these write text; say whose it "
            f"""is, as in --model-settings '{{"{(writers or models)[0]}": {{"{setting}": ...}}}}'"""
        )
    return writers[0]


def _listing(model: str, base: Settings, names: tuple[str, ...], own: Mapping[str, Any]) -> Listing:
    values = vars(base) | dict(own)
    given = values.pop(_NAMES, None) or names
    names = tuple(
        checks.text(_NAMES, name) for name in (given if isinstance(given, list | tuple) else [given])
    )

    return Listing(Plan.make(model, Settings.parse(**values)), names)
