"""What `load` was asked for. `limits.py` resolves the sizes that are left to the device and the model."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import torch

from omnihal.platforms import PlatformInfo
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.platforms.ops.selection import dtype_name
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest

NGRAM = "ngram"
"""The `draft` that needs no model."""
SPLITS = ("tensor_parallel", "expert_parallel", "pipeline_parallel", "cfg_parallel")


@dataclass(frozen=True)
class Settings:
    revision: str | None = None
    device: str = "auto"
    simulate: bool | str = False
    dtype: str = "auto"
    quantize: str | None = None
    graphs: bool = True
    overlap: bool = True
    prefix_cache: bool = True
    kernels: str = "auto"
    strict: bool = False
    compile: bool = False
    worker: str = "auto"
    threads: int | None = None
    max_batch: int | None = None
    max_context: int | None = None
    kv_tokens: int | None = None
    host_kv_tokens: int = 0
    kv_dtype: str = "auto"
    prefill_chunk: int | None = None
    memory_fraction: float | None = None
    draft: str | None = None
    draft_tokens: int | None = None
    tensor_parallel: int = 1
    expert_parallel: int = 1
    pipeline_parallel: int = 1
    pipeline_layers: tuple[int, ...] | None = None
    cfg_parallel: int = 1
    launched: bool = False
    rank_timeout: float = 60.0
    lora: str | None = None
    lora_scale: float = 1.0
    random_weights: bool = False
    voices_dir: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    override_generation_config: Mapping[str, Any] | None = None

    @staticmethod
    def parse(**given: Any) -> "Settings":
        """Checks users' settings. None stands for a setting's default."""
        known = [field.name for field in fields(Settings)]
        if unknown := sorted(set(given) - set(known)):
            raise InvalidRequest(f"unknown setting {unknown[0]!r}; choose from: {', '.join(known)}")
        settings = Settings(**{name: _checked(name, v) for name, v in given.items() if v is not None})
        if settings.worker == "thread" and settings.changes_process:
            raise InvalidRequest("compile and threads change a whole process, so they need worker='process'")
        if settings.worker == "thread" and settings.ranks > 1:
            raise InvalidRequest("each of several ranks is a process, so they need worker='process'")
        if settings.draft_tokens and not settings.draft:
            raise InvalidRequest(f"draft_tokens needs a draft; set that to {NGRAM!r} or a smaller model")
        if settings.launched and settings.ranks == 1:
            raise InvalidRequest(
                "launched is for a model with several ranks; set tensor_parallel, or the like"
            )
        if (layers := settings.pipeline_layers) and len(layers) != settings.pipeline_parallel:
            raise InvalidRequest(
                f"pipeline_layers has {len(layers)} stages; set pipeline_parallel to {len(layers)}"
            )
        return settings

    @property
    def ranks(self) -> int:
        return self.shards * self.pipeline_parallel * self.cfg_parallel

    @property
    def shards(self) -> int:
        """The ranks that share a layer."""
        return self.tensor_parallel * self.expert_parallel

    def refuse_ranks(self, reason: str, *names: str) -> None:
        """Raises unless these settings, or else all that make ranks, are 1."""
        for name in names or SPLITS:
            if (ranks := getattr(self, name)) != 1:
                raise InvalidRequest(f"{name} is {ranks}, and {reason}")

    @property
    def changes_process(self) -> bool:
        return self.compile or self.threads is not None

    def allowance(self, total_bytes: int, taken: int) -> int | None:
        """The bytes that `memory_fraction` leaves beside the weights."""
        return None if self.memory_fraction is None else int(self.memory_fraction * total_bytes) - taken

    def resolve_dtype(self, info: PlatformInfo) -> torch.dtype:
        dtype = info.default_dtype if self.dtype == "auto" else getattr(torch, self.dtype)
        if dtype not in info.dtypes:
            offered = ", ".join(map(dtype_name, info.dtypes))
            raise DeviceUnavailable(f"this {info.name} device has no {self.dtype}; choose from: {offered}")
        return dtype


_CHOICES = {
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "quantize": ("fp8", "int8", "int4"),
    "kv_dtype": ("auto", "fp8"),
    "kernels": ("auto", "reference"),
    "worker": ("auto", "thread", "process"),
}
_DTYPE_NAMES = {"half": "float16", "float": "float32"}
_RANGES = {
    "threads": (1, 1024),
    "tensor_parallel": (1, 64),
    "expert_parallel": (1, 64),
    "pipeline_parallel": (1, 64),
    "cfg_parallel": (1, 3),
    "draft_tokens": (1, 31),
    "max_batch": (1, 1024),
    "max_context": (2, 2**24),
    "kv_tokens": (2, 2**31 - 1),
    "host_kv_tokens": (0, 2**31 - 1),
    "prefill_chunk": (1, 2**16),
}


def json_object(name: str, value: object) -> dict[str, Any]:
    """Given as a mapping, or as its JSON."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, Mapping):
        raise InvalidRequest(
            f"{name} must be a JSON object, with its keys in double quotes, not {checks.shown(value)}"
        )
    return dict(value)


def _layer_counts(value: object) -> tuple[int, ...]:
    if isinstance(value, str):
        value = [int(part) if part.strip().isdecimal() else part for part in value.split(",")]
    counts = value if isinstance(value, list | tuple) and value else [value]
    return tuple(checks.integer("each of pipeline_layers", count, 1, 2**16) for count in counts)


def _checked(name: str, value: object) -> Any:
    if name == "dtype" and isinstance(value, str):
        value = _DTYPE_NAMES.get(value, value)
    if name in _CHOICES:
        return checks.choice(name, dtype_name(value), _CHOICES[name])
    if name in _RANGES:
        return checks.integer(name, value, *_RANGES[name])
    if name == "pipeline_layers":
        return _layer_counts(value)
    if name == "memory_fraction":
        return checks.number(name, value, 0.001, 1)
    if name == "rank_timeout":
        return checks.number(name, value, 1, 86_400)
    if name == "lora_scale":
        return checks.number(name, value, -100, 100)
    if name in ("revision", "draft", "lora", "voices_dir", "tokenizer", "chat_template"):
        return checks.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
    if name == "override_generation_config":
        return json_object(name, value)
    if name == "device" or (name == "simulate" and isinstance(value, str)):
        return str(value)
    return checks.flag(name, value)
