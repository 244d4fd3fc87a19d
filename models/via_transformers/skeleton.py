"""Builds a transformers model that has every module and no weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from omnihal.platforms.errors import Error, describe
from omnihal.runtime.errors import CheckpointError

# These could name code to download, or are the loader's business.
_DROPPED = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")


class Unsupported(Exception):
    """Its text follows the class's name in a message."""


@contextmanager
def refusing(name: str, failure: str) -> Iterator[None]:
    """Turns whatever the class called `name` raises into a refusal. `failure` says what that shows."""
    try:
        yield
    except (Error, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        why = str(error) if isinstance(error, Unsupported) else f"{failure} ({describe(error):.300})"
        raise CheckpointError(
            f"omnihal cannot run {name} of transformers {transformers.__version__}: it {why}"
        ) from error


def class_names(model_type: str) -> list[str]:
    """The classes that write text for a type, of transformers' own."""
    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    return [table[model_type] for table in tables if model_type in table]


def read_class_config(name: str, values: Mapping[str, Any]) -> Any:
    kind = getattr(transformers, name).config_class
    return kind.from_dict(kind._decode_special_floats(_without_code(values)))  # JSON has no infinity.


def _without_code(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: _without_code(item) for key, item in value.items() if key.lstrip("_") not in _DROPPED}


def build_skeleton(name: str, values: Mapping[str, Any], device: torch.device) -> Any:
    """Its parameters are on the meta device. The buffers that follow from the config are on `device`."""
    config = read_class_config(name, values)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        model = getattr(transformers, name)(config).eval().requires_grad_(False)
    stored = model.state_dict().keys()
    derived = [path for path, _ in model.named_buffers(remove_duplicate=False) if path not in stored]
    for path in derived:
        set_tensor(model, path, torch.zeros_like(model.get_buffer(path), device="cpu"))
    # As from_pretrained does. It leaves parameters on the meta device as they are.
    model.initialize_weights()
    for path in derived:
        set_tensor(model, path, model.get_buffer(path).to(device))
    return model


def set_tensor(model: nn.Module, path: str, value: torch.Tensor) -> None:
    owner, _, name = path.rpartition(".")
    module = model.get_submodule(owner)
    is_parameter = isinstance(getattr(module, name), nn.Parameter)
    setattr(module, name, nn.Parameter(value, requires_grad=False) if is_parameter else value)


def fix_rotary_frequencies(model: Any) -> None:
    """Some kinds of RoPE change their frequencies once a batch's longest sequence passes a length.

    The context ends at that length. So the first frequencies always hold, and no step need look.
    """

    def fixed(kind: object) -> object:
        if isinstance(kind, dict):
            return {layer_type: fixed(own) for layer_type, own in kind.items()}
        return "default" if kind in ("dynamic", "longrope") else kind

    for module in model.modules():
        if hasattr(module, "rope_type"):
            module.rope_type = fixed(module.rope_type)
