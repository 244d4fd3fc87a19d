"""Picks a model's family from its config."""

import os

from omnihal.models import qwen3_tts, sensenova, text
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.config import Config
from omnihal.runtime.errors import InvalidRequest

FrontEnd = text.TextFrontEnd | qwen3_tts.SpeechFrontEnd

ONLY_SPEAKS = "this model speaks and does not write text; use speak"
ONLY_WRITES = "this model writes text and does not speak; use generate"

_FRONT_ENDS: dict[str, type[FrontEnd]] = {
    **dict.fromkeys(text.MODEL_TYPES, text.TextFrontEnd),
    qwen3_tts.MODEL_TYPE: qwen3_tts.SpeechFrontEnd,
    sensenova.MODEL_TYPE: sensenova.ImageFrontEnd,
}

BUILT_IN_SIZES = {**text.SIZES, **qwen3_tts.SIZES, **sensenova.SIZES}
"""Configs by model name, so that random weights need no download."""


def built_in_size(model: str | os.PathLike[str]) -> str | None:
    """The built-in name that `model` means: in any case, with or without its owner. A folder comes first."""
    if not isinstance(model, str) or os.path.isdir(model):
        return None
    return next((n for n in BUILT_IN_SIZES if model.lower() in (n.lower(), n.lower().split("/")[-1])), None)


def find_checkpoint(model: str | os.PathLike[str], random_weights: bool) -> Checkpoint:
    if random_weights and (name := built_in_size(model)):
        return Checkpoint(name, built_in=BUILT_IN_SIZES[name])
    if built_in_size(model) and "/" not in os.fspath(model):
        raise InvalidRequest(
            f"{model} names only built-in sizes; set random_weights, or give a folder or owner/name"
        )
    return Checkpoint.find(model)


def open_front_end(checkpoint: Checkpoint, random_weights: bool) -> FrontEnd:
    """Reads and checks everything but the weights."""
    config = Config.read(checkpoint, "config.json")
    kind = config.string("model_type")
    if kind not in _FRONT_ENDS:
        config.refuse("model_type", f"and omnihal runs: {', '.join(_FRONT_ENDS)}")
    return _FRONT_ENDS[kind](checkpoint, random_weights)


def as_writer(front_end: FrontEnd) -> text.TextFrontEnd:
    if not isinstance(front_end, text.TextFrontEnd):
        raise InvalidRequest(ONLY_SPEAKS)
    return front_end


def as_painter(front_end: FrontEnd) -> sensenova.ImageFrontEnd:
    if not isinstance(front_end, sensenova.ImageFrontEnd):
        does = (
            "writes text; use generate" if isinstance(front_end, text.TextFrontEnd) else "speaks; use speak"
        )
        raise InvalidRequest(f"this model does not draw, it {does}")
    return front_end


def as_speaker(front_end: FrontEnd) -> qwen3_tts.SpeechFrontEnd:
    if not isinstance(front_end, qwen3_tts.SpeechFrontEnd):
        raise InvalidRequest(ONLY_WRITES)
    return front_end
