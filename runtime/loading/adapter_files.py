"""Finds an adapter's files: on disk, on Hugging Face, or in the model's own folder."""

import os
import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.loading.checkpoint import (
    ADAPTER_CONFIG,
    CHAT_TEMPLATE,
    ONLY_SAFETENSORS,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
    VOCABULARY_FILES,
    Checkpoint,
    first_few,
)
from omnihal.runtime.loading.hub import REPOSITORY, Repository

_PEFT_TENSORS = "adapter_model.safetensors"


def choose_adapter(checkpoint: Checkpoint, lora: str | None) -> Path | None:
    """The tensors of the adapter that `lora` names, or of one that is saved beside the model's weights."""
    if not checkpoint.has(ADAPTER_CONFIG):
        return None if lora is None else find_adapter(lora)
    checkpoint.refuse_other_formats()
    holds = f"{checkpoint.name} holds a model and an adapter"
    if lora is not None and lora != checkpoint.name:
        named = find_adapter(lora)
        if checkpoint.folder and named.parent.samefile(checkpoint.folder):
            return named
        raise CheckpointError(f"{holds}, and lora names a second; leave lora out, or load the base model")
    if not checkpoint.has(_PEFT_TENSORS):
        raise CheckpointError(
            f"{checkpoint.name} has {ADAPTER_CONFIG} and no {_PEFT_TENSORS}; save the adapter as that, or if "
            f"it is merged into the weights, load a copy of the folder without {ADAPTER_CONFIG}"
        )
    base = checkpoint.json(ADAPTER_CONFIG).get("base_model_name_or_path")
    if lora is None and checkpoint.repository and base not in (None, checkpoint.name):
        # Here transformers passes over the repository's weights, which may have the adapter merged in.
        raise CheckpointError(f"{holds} for {base}; load {base}, and set lora to {checkpoint.name}")
    return checkpoint.path(_PEFT_TENSORS)


def with_adapters_tokenizer(checkpoint: Checkpoint, tensors: Path) -> Checkpoint:
    """Takes the tokenizer and the chat template that a PEFT adapter was trained with, where it has them."""
    adapter = Checkpoint(str(tensors.parent), tensors.parent)
    if adapter.folder == checkpoint.folder or not adapter.has(ADAPTER_CONFIG):
        return checkpoint
    own, base = (each.json(TOKENIZER_CONFIG, optional=True) for each in (adapter, checkpoint))
    files = [file for file in (SPECIAL_TOKENS, CHAT_TEMPLATE) if adapter.has(file)]
    if own.get("chat_template"):  # The model's chat_template.jinja would otherwise outrank it.
        files.append(CHAT_TEMPLATE)
    template = own.get("chat_template") or base.get("chat_template")
    if adapter.has("tokenizer.json") or adapter.has("vocab.json"):
        files += VOCABULARY_FILES
        if own:  # The tokenizer is complete, so none of the model's settings apply to it.
            files, base = [*files, SPECIAL_TOKENS], {}
    config = {TOKENIZER_CONFIG: {**base, **own, "chat_template": template}} if own else {}
    return replace(
        checkpoint, built_in={**checkpoint.built_in, **config}, replaced=dict.fromkeys(files, adapter)
    )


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
    return _download_adapter(Repository(hub[1]), hub[2])


def _download_adapter(repository: Repository, file: str | None) -> Path:
    if file is None:
        # With neither a listing nor a cache, the download says what is wrong.
        files = repository.listing or repository.cached_files() or [_PEFT_TENSORS]
        file = _only_adapter(repository.name, [each for each in files if each.endswith(".safetensors")])
    if not repository.fetch(file) or repository.snapshot is None:
        raise CheckpointError(f"{repository.name} has no {file}")

    def fetch_beside(name: str) -> bool:
        return repository.fetch(str(PurePosixPath(file).with_name(name)))

    if fetch_beside(ADAPTER_CONFIG):
        vocabulary = ("added_tokens.json",) if fetch_beside("tokenizer.json") else VOCABULARY_FILES
        for name in (TOKENIZER_CONFIG, CHAT_TEMPLATE, SPECIAL_TOKENS, *vocabulary):
            fetch_beside(name)
    return repository.snapshot / file


def _only_adapter(place: str, files: list[str]) -> str:
    if _PEFT_TENSORS in files:
        return _PEFT_TENSORS
    if not files:
        raise CheckpointError(f"{place} has no .safetensors file; {ONLY_SAFETENSORS}")
    if len(files) > 1:
        raise CheckpointError(
            f"{place} has several adapters ({first_few(sorted(files))}); name one, as in "
            f"{place.rstrip('/')}/{min(files)}"
        )
    return files[0]
