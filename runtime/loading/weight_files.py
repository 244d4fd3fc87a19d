"""Which files hold a checkpoint's weights: to download them, and to notice that they have changed."""

import os
import reprlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath

from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.loading.checkpoint import ADAPTER_CONFIG, ONLY_SAFETENSORS, Checkpoint

Fingerprint = dict[Path, tuple[int, int]]
"""Each file's size and modification time."""

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "vocab.json", "added_tokens.json")  # A worker reads these for constraints.


def weight_files(checkpoint: Checkpoint, folder: str) -> list[str]:
    """The safetensors files of one folder: those that transformers would read."""
    base = PurePosixPath(folder)
    chosen = checkpoint.json(str(base / "config.json"), optional=True).get("transformers_weights")
    names = [_plain_name(chosen, "transformers_weights in config.json")] if chosen else [_SINGLE, _INDEX]
    file = next((str(base / name) for name in names if checkpoint.has(str(base / name))), None)
    if file is None:
        checkpoint.refuse_missing(str(base / names[0]), f"convert its weights: {ONLY_SAFETENSORS}")
    if file.endswith(".safetensors"):
        return [file]
    index, shards = f"{file} of {checkpoint.name}", checkpoint.json(file).get("weight_map")
    if not isinstance(shards, dict):
        raise CheckpointError(f"{index} has no weight_map")
    return sorted({str(base / _plain_name(shard, index)) for shard in shards.values()})


def all_weight_files(checkpoint: Checkpoint) -> list[str]:
    return [file for folder in sorted(checkpoint.weight_folders) for file in weight_files(checkpoint, folder)]


def _plain_name(name: object, source: str) -> str:
    if not isinstance(name, str) or "/" in name or "\\" in name:
        raise CheckpointError(f"{source} names the file {reprlib.repr(name)}, outside its folder")
    if not name.endswith((".safetensors", ".safetensors.index.json")):
        raise CheckpointError(f"{source} names the file {reprlib.repr(name)}; {ONLY_SAFETENSORS}")
    return name


def download_weights(checkpoint: Checkpoint) -> None:
    """Call it once the configs have been read, since they say which folders hold weights."""
    if checkpoint.repository:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(checkpoint.path, all_weight_files(checkpoint)))


def fingerprint(checkpoint: Checkpoint, random_weights: bool, lora: str | None) -> Fingerprint:
    """Of the files that a worker reads. `lora` is the path of an adapter's tensors."""
    paths = [] if lora is None else [Path(lora), Path(lora).with_name(ADAPTER_CONFIG)]
    for file in _VOCABULARIES:
        owner = checkpoint.replaced.get(file, checkpoint)
        if owner.folder and not owner.repository:  # A snapshot only gains files, as others download them.
            paths.append(owner.folder / file)
    if checkpoint.folder and not random_weights:
        for part in sorted(checkpoint.weight_folders):
            with suppress(CheckpointError):  # The load names what is wrong.
                paths += [checkpoint.folder / file for file in weight_files(checkpoint, part)]
    stats = {path: path.stat() for path in paths if os.path.isfile(path)}
    return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}
