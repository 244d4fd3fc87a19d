"""A model's files: a folder, a download, or configs that are built in."""

import json
import os
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from omnihal.platforms.errors import describe
from omnihal.runtime.errors import CheckpointError

_CONFIG_FILES = ["*.json", "*merges.txt", "*.jinja"]
_OTHER_RUNTIMES = ["onnx/*", "original/*", "consolidated*"]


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
        if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
            raise CheckpointError(
                f"there is no folder {name!r}, and it is not a Hugging Face id (owner/name)"
            )
        return Checkpoint(name, _download(name, _CONFIG_FILES, quiet=True), from_hub=True)

    def with_weights(self) -> "Checkpoint":
        if not self.from_hub or self.folder is None:
            return self
        cached = any(self.folder.glob("*.safetensors"))  # Then there is probably no progress to show.
        return replace(self, folder=_download(self.name, [*_CONFIG_FILES, "*.safetensors"], quiet=cached))

    def has(self, file: str) -> bool:
        return file in self.built_in or (self.folder is not None and (self.folder / file).is_file())

    def path(self, file: str) -> Path:
        if self.folder is None or not self.has(file):
            raise CheckpointError(f"{self.name} has no {file}")
        return self.folder / file

    def text(self, file: str) -> str:
        try:
            return self.path(file).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise CheckpointError(f"{file} of {self.name} is unreadable: {describe(error)}") from error

    def json(self, file: str, optional: bool = False) -> Mapping[str, Any]:
        if file in self.built_in:
            return self.built_in[file]
        if optional and not self.has(file):
            return {}
        try:
            document = json.loads(self.text(file))
        except (json.JSONDecodeError, RecursionError) as error:
            raise CheckpointError(f"{file} of {self.name} is not valid JSON: {error}") from error
        if not isinstance(document, dict):
            raise CheckpointError(f"{file} of {self.name} must hold a JSON object")
        return document


def _download(repository: str, wanted: list[str], quiet: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **(options | {"disable": True}))

    try:
        folder = snapshot_download(
            repository,
            allow_patterns=wanted,
            ignore_patterns=_OTHER_RUNTIMES,
            tqdm_class=Silent if quiet else None,
        )
    except PermissionError as error:
        raise CheckpointError(f"cannot download {repository} into {error.filename}; set HF_HOME") from error
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        raise CheckpointError(
            f"{repository!r} is no folder, and does not download from Hugging Face; check its name, your "
            f"access and the network ({textwrap.shorten(describe(error), 120)})"
        ) from error
    return Path(folder)
