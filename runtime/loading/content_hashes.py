"""Tells one model from another by what its files hold, whatever they are named and wherever they lie."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from omnihal.runtime.loading.checkpoint import ADAPTER_CONFIG, Checkpoint
from omnihal.runtime.loading.weight_files import all_weight_files

_SAMPLES, _SAMPLE_BYTES = 512, 4096


def config_hash(checkpoint: Checkpoint) -> str:
    files = (str(PurePosixPath(folder, "config.json")) for folder in sorted(checkpoint.weight_folders))
    configs = [checkpoint.json(file, optional=True) for file in files]
    return hashlib.sha256(json.dumps(configs, sort_keys=True).encode()).hexdigest()


def weights_hash(checkpoint: Checkpoint) -> str:
    """It reads every byte, since a fine-tune may change any of them."""
    return _hash_of_all([checkpoint.path(file) for file in all_weight_files(checkpoint)])


def adapter_hash(lora: str) -> str:
    return _hash_of_all(
        [path for path in (Path(lora), Path(lora).with_name(ADAPTER_CONFIG)) if path.exists()]
    )


def sampled_hashes(paths: Iterable[Path]) -> list[bytes]:
    """In no file's order. It reads a few MiB of each, which tells nearly any fine-tune from its base."""
    return sorted(map(_sampled_hash, paths))


def _sampled_hash(path: Path) -> bytes:
    size = path.stat().st_size
    digest = hashlib.sha256(b"%d" % size)
    with path.open("rb") as file:
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()


def _hash_of_all(paths: list[Path]) -> str:
    with ThreadPoolExecutor(8) as pool:
        return hashlib.sha256(b"".join(pool.map(_hash, paths))).hexdigest()


def _hash(path: Path) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.digest()
