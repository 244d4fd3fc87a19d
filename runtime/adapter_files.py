"""Finds an adapter's tensors: in a file, in a folder, or on Hugging Face."""

import glob
import os
import re
from pathlib import Path, PurePosixPath

from omnihal.runtime.checkpoint import ONLY_SAFETENSORS, Checkpoint, first_few
from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.hub import REPOSITORY, download

ADAPTER_CONFIG = "adapter_config.json"


def find_adapter(name: str) -> Path:
    """The absolute path of an adapter's tensors, from a file, a folder, or a Hugging Face id to download."""
    path = Path(os.path.expanduser(name)).absolute()
    if name and os.path.isdir(path):
        return path / _only_adapter(name, [file.name for file in path.glob("[!.]*.safetensors")])
    if os.path.isfile(path):
        if path.suffix in (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".json"):
            raise CheckpointError(
                f"lora is {name}; give a .safetensors file or its folder: {ONLY_SAFETENSORS}"
            )
        return path
    hub = re.fullmatch(rf"({REPOSITORY})(?<!\.safetensors)(?:/((?:\w[^/\\]*/)*[^/\\]+\.safetensors))?", name)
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
    return Checkpoint(repository, download(repository, wanted, quiet=cached).absolute()).path(file)


def _only_adapter(place: str, files: list[str]) -> str:
    if (peft_file := "adapter_model.safetensors") in files:
        return peft_file
    if not files:
        raise CheckpointError(f"{place} has no .safetensors file; {ONLY_SAFETENSORS}")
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
        folder = download(repository, [ADAPTER_CONFIG], quiet=True)
        files = [file.relative_to(folder).as_posix() for file in folder.rglob("*")]
    return [file for file in files if file.endswith(".safetensors")]
