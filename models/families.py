"""Picks a model's family from its config. A built-in family is registered here, and nowhere else."""

import os
from importlib import metadata

from omnihal.models import qwen3_tts, sensenova, text, via_transformers, whisper
from omnihal.models.protocols import Draws, Processor, Speaks, Transcribes, Writes
from omnihal.platforms.errors import describe
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.config import Config

ENTRY_POINT_GROUP = "omnihal.models"
"""Another package names a processor's class here, under the `model_type` that it runs."""

PROCESSORS: dict[str, type[Processor]] = {
    **dict.fromkeys(text.MODEL_TYPES, text.TextProcessor),
    qwen3_tts.MODEL_TYPE: qwen3_tts.SpeechProcessor,
    sensenova.MODEL_TYPE: sensenova.ImageProcessor,
    whisper.MODEL_TYPE: whisper.WhisperProcessor,
}
"""The built-in families, by the `model_type` in config.json."""

BUILT_IN_SIZES = {name: files for each in PROCESSORS.values() for name, files in each.built_in_sizes.items()}
"""Configs by model name, so that random weights need no download."""


def built_in_size(model: str | os.PathLike[str]) -> str | None:
    """The built-in name that `model` means: in any case, with or without its owner. A folder comes first."""
    if not isinstance(model, str) or os.path.isdir(model):
        return None
    return next((n for n in BUILT_IN_SIZES if model.lower() in (n.lower(), n.lower().split("/")[-1])), None)


def find_checkpoint(
    model: str | os.PathLike[str], random_weights: bool, revision: str | None = None
) -> Checkpoint:
    if random_weights and revision is None and (name := built_in_size(model)):
        return Checkpoint(name, built_in=BUILT_IN_SIZES[name])
    if built_in_size(model) and "/" not in os.fspath(model):
        remedy = "leave revision out" if random_weights else "set random_weights"
        raise InvalidRequest(f"{model} names only built-in sizes; {remedy}, or give a folder or owner/name")
    return Checkpoint.find(model, revision)


def processor_class(checkpoint: Checkpoint) -> type[Processor]:
    config = Config.read(checkpoint, "config.json")
    config.only("configuration_files")  # transformers would read one of these in its place.
    kind = config.string("model_type")
    if kind in PROCESSORS:
        return PROCESSORS[kind]
    installed = metadata.entry_points(group=ENTRY_POINT_GROUP)
    if kind not in installed.names:
        return via_transformers.processor_class(config, ", ".join([*PROCESSORS, *sorted(installed.names)]))
    return _load_installed(kind, installed.select(name=kind))


def _load_installed(kind: str, entries: metadata.EntryPoints) -> type[Processor]:
    """Only the family that a checkpoint needs is imported, so a broken package harms no other."""
    if len(targets := sorted({entry.value for entry in entries})) > 1:
        raise InvalidRequest(f"{' and '.join(targets)} are each installed for {kind}; uninstall all but one")
    family = f"the {ENTRY_POINT_GROUP} entry point for {kind}, {targets[0]},"
    try:
        loaded: type[Processor] = entries[kind].load()
    except Exception as error:
        raise InvalidRequest(f"{family} does not load: {describe(error)}") from error
    if not isinstance(loaded, type) or {Writes, Speaks, Draws, Transcribes}.isdisjoint(loaded.__mro__):
        raise InvalidRequest(
            f"{family} must be a class that derives from Writes, Speaks, Draws or Transcribes"
        )
    return loaded


def open_processor(checkpoint: Checkpoint, random_weights: bool) -> Processor:
    """Reads and checks everything but the weights."""
    try:
        return processor_class(checkpoint)(checkpoint, random_weights)
    except CheckpointError:
        checkpoint.refuse_other_formats()  # GGUF files often come with a config.json of one line.
        raise
