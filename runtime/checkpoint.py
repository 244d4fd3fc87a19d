"""A model's files: a folder, a download, or configs that are built in. None of them is ever run."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from omnihal.platforms.errors import describe
from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.hub import REPOSITORY, download

MOST_TEXT_BYTES = 64 * 2**20
"""Of a tokenizer's or a template's file."""
MOST_JSON_BYTES = 16 * 2**20
"""Of a config, a vocabulary or an index. Parsed, it can take 25 times as much."""
ONLY_SAFETENSORS = "only safetensors files are read, since a pickle (.bin, .pt) can run code"

_CONFIG_FILES = ["*.json", "*merges.txt", "*.jinja"]
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path | None = None
    built_in: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """JSON documents by file name, for a model that has no folder."""
    from_hub: bool = False

    @staticmethod
    def find(model: str | os.PathLike[str]) -> "Checkpoint":
        """A folder, or else a Hugging Face id, of which all but the weights is downloaded."""
        name = os.fspath(model)
        path = Path(os.path.expanduser(name))
        if name and os.path.isdir(path):
            return Checkpoint(name, path.absolute())
        if os.path.isfile(path):
            raise CheckpointError(f"{name} is a file; give the folder that holds config.json")
        if not isinstance(model, str) or not re.fullmatch(REPOSITORY, name):
            raise CheckpointError(
                f"there is no folder {name!r}, and it is not a Hugging Face id (owner/name)"
            )
        return Checkpoint(name, download(name, _CONFIG_FILES, quiet=True), from_hub=True)

    def with_weights(self) -> "Checkpoint":
        if not self.from_hub or self.folder is None:
            return self
        cached = any(self.folder.glob("*.safetensors"))  # Then there is probably no progress to show.
        return replace(self, folder=download(self.name, [*_CONFIG_FILES, "*.safetensors"], quiet=cached))

    def has(self, file: str) -> bool:
        """A broken link counts, so that an optional file is not passed over in silence."""
        return file in self.built_in or (self.folder is not None and os.path.lexists(self.folder / file))

    def path(self, file: str) -> Path:
        """Links are followed: a snapshot in Hugging Face's cache holds nothing else."""
        if self.folder is None or not self.has(file):
            raise CheckpointError(f"{self.name} has no {file}")
        if not os.path.exists(path := self.folder / file):
            raise CheckpointError(
                f"{file} of {self.name} is a broken link; fetch it again, or copy the folder with cp -rL"
            )
        if not path.is_file():
            raise CheckpointError(f"{file} of {self.name} is a folder, a pipe or a device, not a file")
        return path

    def read(self, file: str, count: int) -> bytes:
        """Its first `count` bytes."""
        try:
            with self.path(file).open("rb") as stream:
                data = stream.read(min(count, os.fstat(stream.fileno()).st_size))
        except OSError as error:
            raise CheckpointError(f"{file} of {self.name} is unreadable: {error.strerror}") from error
        if data.startswith(_LFS_POINTER):
            raise CheckpointError(f"{file} of {self.name} is only a Git LFS pointer; run git lfs pull there")
        return data

    def text(self, file: str, most_bytes: int = MOST_TEXT_BYTES) -> str:
        """From UTF-8, UTF-16 or UTF-32, with any line endings."""
        if len(data := self.read(file, most_bytes + 1)) > most_bytes:
            raise CheckpointError(f"{file} of {self.name} is over {most_bytes >> 20} MiB, the most for it")
        try:
            text = data.decode(json.detect_encoding(data))
        except UnicodeError as error:
            raise CheckpointError(
                f"{file} of {self.name} is unreadable ({describe(error)}); save it as UTF-8"
            ) from error
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def json(self, file: str, optional: bool = False) -> Mapping[str, Any]:
        if file in self.built_in:
            return self.built_in[file]
        if optional and not self.has(file):
            return {}
        text = self.text(file, MOST_JSON_BYTES)
        try:
            document = json.loads(text)
        except json.JSONDecodeError as error:
            raise CheckpointError(f"{file} of {self.name} is not valid JSON: {error}") from error
        except (RecursionError, ValueError):
            raise CheckpointError(
                f"{file} of {self.name} nests too deeply, or has a number of thousands of digits"
            ) from None
        if not isinstance(document, dict):
            raise CheckpointError(f"{file} of {self.name} must hold a JSON object")
        return document


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
