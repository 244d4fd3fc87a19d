"""A model's files: a folder, a download, or configs that are built in. And an adapter's."""

import glob
import json
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from omnihal.platforms.errors import describe
from omnihal.runtime.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"

_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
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
        if not isinstance(model, str) or not re.fullmatch(_REPOSITORY, name):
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


def find_adapter(name: str) -> Path:
    """The absolute path of an adapter's tensors, from a file, a folder, or a Hugging Face id to download."""
    path = Path(os.path.expanduser(name)).absolute()
    if name and os.path.isdir(path):
        return path / _only_adapter(name, [file.name for file in path.glob("[!.]*.safetensors")])
    if os.path.isfile(path):
        if path.suffix in (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".json"):
            raise CheckpointError(f"lora is {name}; give a .safetensors file, or the folder that holds one")
        return path
    hub = re.fullmatch(rf"({_REPOSITORY})(?<!\.safetensors)(?:/((?:\w[^/\\]*/)*[^/\\]+\.safetensors))?", name)
    if hub is None or os.path.isdir(hub[1]):  # As for a model, a folder comes first.
        raise CheckpointError(
            f"lora is {name!r}, which is no file, folder or Hugging Face id (owner/name, or "
            "owner/name/file.safetensors)"
        )
    return _download_adapter(hub[1], hub[2] or _only_adapter(name, _listed_adapters(hub[1])))


def _download_adapter(repository: str, file: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    wanted = [glob.escape(str(each)) for each in (file, PurePosixPath(file).with_name(ADAPTER_CONFIG))]
    try:
        cached = try_to_load_from_cache(repository, file) is not None
    except ValueError:  # The download says what is wrong with the name.
        cached = False
    return Checkpoint(repository, _download(repository, wanted, quiet=cached).absolute()).path(file)


def _only_adapter(place: str, files: list[str]) -> str:
    if (peft_file := "adapter_model.safetensors") in files:
        return peft_file
    if not files:
        raise CheckpointError(f"{place} has no .safetensors file; only safetensors adapters are read")
    if len(files) > 1:
        raise CheckpointError(
            f"{place} has several adapters ({first_few(sorted(files))}); name one, as in "
            f"{place.rstrip('/')}/{min(files)}"
        )
    return files[0]


def _listed_adapters(repository: str) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        files = list_repo_files(repository)
    except Exception:  # Offline, the cache answers. Otherwise the download fails too, and says why.
        folder = _download(repository, [ADAPTER_CONFIG], quiet=True)
        files = [file.relative_to(folder).as_posix() for file in folder.rglob("*")]
    return [file for file in files if file.endswith(".safetensors")]


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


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
