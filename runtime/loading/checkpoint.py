"""A model's files: a folder, a download, or configs that are built in. None of them is ever run."""

import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from omnihal.platforms.errors import describe
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.loading.hub import REPOSITORY, Repository

ADAPTER_CONFIG = "adapter_config.json"
CHAT_TEMPLATE, TOKENIZER_CONFIG = "chat_template.jinja", "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json")
ONLY_SAFETENSORS = "only safetensors files are read, since a pickle (.bin, .pt) can run code"

_NO_GGUF = "which omnihal does not read; load the safetensors checkpoint that it was converted from"
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Checkpoint:
    """A file on Hugging Face is downloaded when it is first asked for, so no unused one is."""

    name: str
    folder: Path | None = None
    built_in: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """JSON documents by file name, which are not read from the folder."""
    repository: Repository | None = None
    replaced: Mapping[str, "Checkpoint"] = field(default_factory=dict)
    """For each of these file names, the checkpoint that answers in this one's place."""
    weight_folders: set[str] = field(default_factory=lambda: {"."})
    """Each folder whose config.json has been read. A model's weights lie beside its configs."""

    @staticmethod
    def find(
        model: str | os.PathLike[str],
        revision: str | None = None,
        known_by: Sequence[str] = ("config.json", ADAPTER_CONFIG),
    ) -> "Checkpoint":
        """A folder, or else a Hugging Face id, whose commit the first of the files in `known_by` settles."""
        name = os.fspath(model)
        path = Path(os.path.expanduser(name))
        if name and os.path.isdir(path):
            if revision is not None:
                raise InvalidRequest(
                    f"revision is for a Hugging Face id, and {name} is a folder; leave it out"
                )
            return Checkpoint(name, path.absolute())
        if name.lower().endswith(".gguf"):
            raise CheckpointError(f"{name} is a GGUF file, {_NO_GGUF}")
        if os.path.isfile(path):
            raise CheckpointError(f"{name} is a file; give the folder that holds {known_by[0]}")
        if not isinstance(model, str) or not re.fullmatch(REPOSITORY, name):
            raise CheckpointError(
                f"there is no folder {name!r}, and it is not a Hugging Face id (owner/name)"
            )
        if revision is not None and not revision.strip():
            raise InvalidRequest("revision is empty; give a branch, a tag or a commit, or leave it out")
        repository = Repository(name, revision)
        any(map(repository.fetch, known_by))
        return Checkpoint(name, repository.snapshot, repository=repository)

    def has(self, file: str) -> bool:
        """A broken link counts, so that an optional file is not passed over in silence."""
        if file in self.built_in:
            return True
        if file in self.replaced:
            return self.replaced[file].has(file)
        if self.folder is None:
            return False
        return self.repository.fetch(file) if self.repository else os.path.lexists(self.folder / file)

    def path(self, file: str) -> Path:
        """Links are followed: a snapshot in Hugging Face's cache holds nothing else."""
        if file in self.replaced:
            return self.replaced[file].path(file)
        if self.folder is None or not self.has(file):
            self.refuse_missing(file)
        if not os.path.exists(path := self.folder / file):
            raise CheckpointError(
                f"{file} of {self.name} is a broken link; fetch it again, or copy the folder with cp -rL"
            )
        return path

    def read(self, file: str, count: int = -1) -> bytes:
        """All of it, or its first `count` bytes."""
        try:
            with self.path(file).open("rb") as stream:
                data = stream.read(count)
        except OSError as error:
            raise CheckpointError(f"{self._named(file)} is unreadable: {error.strerror}") from error
        if data.startswith(_LFS_POINTER):
            raise CheckpointError(f"{self._named(file)} is only a Git LFS pointer; run git lfs pull there")
        return data

    def text(self, file: str) -> str:
        """In the encodings that `json` reads, and with any line endings."""
        data = self.read(file)
        try:
            return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        except UnicodeError as error:
            raise CheckpointError(
                f"{self._named(file)} is unreadable ({describe(error)}); save it as UTF-8"
            ) from error

    def json(self, file: str, optional: bool = False) -> Mapping[str, Any]:
        if file in self.built_in:
            return self.built_in[file]
        if optional and not self.has(file):
            return {}
        try:
            document = json.loads(self.read(file))
        except (json.JSONDecodeError, UnicodeError) as error:
            raise CheckpointError(f"{self._named(file)} is not valid JSON: {error}") from error
        if not isinstance(document, dict):
            raise CheckpointError(f"{self._named(file)} must hold a JSON object")
        if (path := PurePosixPath(file)).name == "config.json":
            self.weight_folders.add(str(path.parent))
        return document

    def refuse_missing(self, file: str, remedy: str = "") -> NoReturn:
        if self.repository and self.repository.unreachable:
            raise CheckpointError(self.repository.unreachable)
        self.refuse_other_formats()
        raise CheckpointError(f"{self.name} has no {file}{remedy and '; '}{remedy}")

    def refuse_other_formats(self) -> None:
        """Names what the checkpoint holds in place of a model's weights, if that is an adapter or GGUF."""
        if self.repository:
            files = self.repository.listing or self.repository.cached_files()
        else:
            files = [file.name for file in self.folder.glob("*")] if self.folder else []
        if any(file.startswith(("model.safetensors", "pytorch_model")) for file in files):
            return
        if any(file.lower().endswith(".gguf") for file in files):
            raise CheckpointError(f"{self.name} holds GGUF files, {_NO_GGUF}")
        if ADAPTER_CONFIG in files:
            base = self.json(ADAPTER_CONFIG, optional=True).get("base_model_name_or_path") or "its base model"
            raise CheckpointError(
                f"{self.name} is an adapter, not a whole model; load {base}, and set lora to {self.name}"
            )

    def _named(self, file: str) -> str:
        return f"{file} of {self.replaced.get(file, self).name}"


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
