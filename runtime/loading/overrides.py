"""Settings that stand in for a text model's own files: its tokenizer, chat template and generation config."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from omnihal.runtime import checks
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.loading.checkpoint import (
    CHAT_TEMPLATE,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
    VOCABULARY_FILES,
    Checkpoint,
)

TOKEN_CAP = "omnihal_max_new_tokens"
"""A key of the overridden generation config: as in vLLM, no request may pass its `max_new_tokens`."""

_VOCABULARIES = ("tokenizer.json", "vocab.json")
_GENERATION_CONFIG = "generation_config.json"
_NUMBERS = {
    "temperature": (0, 100),
    "top_p": (1e-6, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_LEAST_INTEGERS = {"top_k": -1, "max_new_tokens": 1, "min_new_tokens": 0}
_OTHER_KEYS = "do_sample eos_token_id stop_strings suppress_tokens begin_suppress_tokens bad_words_ids"


def with_tokenizer(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """From a folder or a Hugging Face id. Its chat template, or its lack of one, comes with it."""
    if name == checkpoint.name:  # So that `revision` holds for it too.
        return checkpoint
    try:
        source = Checkpoint.find(name, known_by=_VOCABULARIES)
        if not any(map(source.has, _VOCABULARIES)):
            source.refuse_missing(_VOCABULARIES[0])
    except CheckpointError as error:
        raise CheckpointError(f"tokenizer cannot be used: {error}") from error
    built_in = {file: each for file, each in checkpoint.built_in.items() if file != TOKENIZER_CONFIG}
    files = (*VOCABULARY_FILES, SPECIAL_TOKENS, TOKENIZER_CONFIG, CHAT_TEMPLATE)
    return replace(checkpoint, built_in=built_in, replaced=dict.fromkeys(files, source))


def with_chat_template(checkpoint: Checkpoint, template: str) -> Checkpoint:
    config = {**checkpoint.json(TOKENIZER_CONFIG, optional=True), "chat_template": _source(template)}
    return replace(
        checkpoint,
        built_in={**checkpoint.built_in, TOKENIZER_CONFIG: config},
        replaced={**checkpoint.replaced, CHAT_TEMPLATE: Checkpoint(checkpoint.name)},  # Which has no files.
    )


def _source(template: str) -> object:
    """`template` is a file's path, or the text itself."""
    if os.path.exists(expanded := os.path.expanduser(template)):
        path = Path(expanded).absolute()
        folder = Checkpoint(str(path.parent), path.parent)
        source = (
            folder.json(path.name).get("chat_template") if path.suffix == ".json" else folder.text(path.name)
        )
    elif "{{" in template or "{%" in template:
        source = template
    else:
        raise InvalidRequest(f"chat_template is {template[:200]!r}, which is neither a file nor Jinja")
    if not source or not isinstance(source, str | list):
        raise InvalidRequest(f"chat_template is {template}, which holds no template")
    return source


def with_generation_config(checkpoint: Checkpoint, changes: Mapping[str, Any]) -> Checkpoint:
    """A null removes the checkpoint's value, whatever the key."""
    given = {key: _checked(key, value) for key, value in changes.items() if value is not None}
    file = _GENERATION_CONFIG if checkpoint.has(_GENERATION_CONFIG) else "config.json"
    config = {**checkpoint.json(file), **changes, **given, TOKEN_CAP: given.get("max_new_tokens")}
    limits = given.get("top_k", 0) > 0 or given.get("top_p", 1) < 1 or given.get("min_p")
    if (given.get("temperature") or limits) and "do_sample" not in given and not config.get("do_sample"):
        config |= {"do_sample": True, "top_k": config.get("top_k") or 0}  # As they would in a request.
    return replace(checkpoint, built_in={**checkpoint.built_in, _GENERATION_CONFIG: config})


def _checked(key: str, value: object) -> Any:
    name = f"{key} in override_generation_config"
    if key in _NUMBERS:
        return checks.number(name, value, *_NUMBERS[key])
    if key in _LEAST_INTEGERS:
        return checks.integer(name, value, _LEAST_INTEGERS[key])
    if key not in _OTHER_KEYS.split():
        known = ", ".join([*_NUMBERS, *_LEAST_INTEGERS, *_OTHER_KEYS.split()])
        raise InvalidRequest(
            f"override_generation_config cannot set {checks.shown(key)}; choose from: {known}"
        )
    return value
