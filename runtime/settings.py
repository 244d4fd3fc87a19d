"""What `load` was asked for, and the limits that follow from the model and the device."""

import logging
import os
import sys
from dataclasses import dataclass, fields
from typing import Any

import torch

from omnihal.platforms import PlatformInfo
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.platforms.ops.selection import dtype_name
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest

log = logging.getLogger("omnihal")

DEFAULT_CONTEXT = 32_768
TOKENS_PER_SLOT = 1024  # What the default KV pool holds for each running request.


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    simulate: bool | str = False
    dtype: str = "auto"
    graphs: bool = True
    overlap: bool = True
    prefix_cache: bool = True
    kernels: str = "auto"
    strict: bool = False
    compile: bool = False
    worker: str = "auto"
    threads: int | None = None
    max_batch: int = 32
    max_context: int | None = None
    kv_tokens: int | None = None
    prefill_chunk: int = 512
    memory_fraction: float | None = None
    tensor_parallel: int = 1
    cfg_parallel: int = 1
    rank_timeout: float = 60.0
    lora: str | None = None
    lora_scale: float = 1.0
    random_weights: bool = False
    voices_dir: str | None = None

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
        return settings

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.cfg_parallel

    @property
    def changes_process(self) -> bool:
        return self.compile or self.threads is not None

    def allowance(self, total_bytes: int, taken: int) -> int | None:
        """The bytes that `memory_fraction` leaves for the KV pool."""
        return None if self.memory_fraction is None else int(self.memory_fraction * total_bytes) - taken

    def resolve_dtype(self, info: PlatformInfo) -> torch.dtype:
        dtype = info.default_dtype if self.dtype == "auto" else getattr(torch, self.dtype)
        if dtype not in info.dtypes:
            offered = ", ".join(map(dtype_name, info.dtypes))
            raise DeviceUnavailable(f"this {info.name} device has no {self.dtype}; choose from: {offered}")
        return dtype


_CHOICES = {
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "kernels": ("auto", "reference"),
    "worker": ("auto", "thread", "process"),
}
_RANGES = {
    "threads": (1, 1024),
    "tensor_parallel": (1, 64),
    "cfg_parallel": (1, 3),
    "max_batch": (1, 1024),
    "max_context": (2, 2**24),
    "kv_tokens": (2, 2**31 - 1),
    "prefill_chunk": (1, 2**16),
}


def _checked(name: str, value: object) -> Any:
    if name in _CHOICES:
        return checks.choice(name, dtype_name(value), _CHOICES[name])
    if name in _RANGES:
        return checks.integer(name, value, *_RANGES[name])
    if name == "memory_fraction":
        return checks.number(name, value, 0.001, 1)
    if name == "rank_timeout":
        return checks.number(name, value, 1, 86_400)
    if name == "lora_scale":
        return checks.number(name, value, -100, 100)
    if name in ("lora", "voices_dir"):
        return checks.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
    if name == "device" or (name == "simulate" and isinstance(value, str)):
        return str(value)
    return checks.flag(name, value)


@dataclass(frozen=True)
class Limits:
    max_batch: int
    max_context: int
    """Rows of one request, prompt and output together. Never more than the pool holds."""
    page_size: int
    pages: int
    prefill_chunk: int
    pool_bytes: int = 0
    """With the spare page."""
    spare_bytes: int = sys.maxsize
    """What was free at the load, beside the weights and the pool."""

    @property
    def table_width(self) -> int:
        return self.pages_for(self.max_context)

    def pages_for(self, rows: int) -> int:
        return -(-rows // self.page_size)


def resolve_limits(
    settings: Settings,
    model_context: int,
    page_size: int,
    token_bytes: int,
    free_bytes: int,
    allowance: int | None = None,
    contexts: int = 1,
) -> Limits:
    """The default pool follows the configured load, and leaves half of the free memory alone.

    `contexts` is how many of the longest it should hold at once.
    """
    context = settings.max_context or min(model_context, DEFAULT_CONTEXT)
    if settings.kv_tokens is not None:
        tokens = settings.kv_tokens
    else:
        wanted = max(contexts * context, settings.max_batch * min(context, TOKENS_PER_SLOT))
        affordable = free_bytes // 2 // token_bytes
        if allowance is not None:  # It must cover the spare page too.
            affordable = min(affordable, (allowance // token_bytes // page_size - 1) * page_size)
        tokens = max(min(wanted, affordable), settings.max_context or page_size)
    pages = -(-tokens // page_size)
    if pages * page_size < (settings.max_context or 0):
        log.warning("max_context is %d, as that is all that kv_tokens holds", pages * page_size)
    if (needed := (pages + 1) * page_size * token_bytes) > free_bytes:
        raise InvalidRequest(
            f"a KV pool of {tokens} tokens needs {needed / 2**20:.0f} MiB, and the device has "
            f"{free_bytes / 2**20:.0f} MiB free; lower kv_tokens or max_context"
        )
    if allowance is not None and needed > allowance:
        raise InvalidRequest(
            f"a KV pool of {tokens} tokens needs {needed / 2**20:.0f} MiB, and memory_fraction leaves "
            f"{max(allowance, 0) / 2**20:.0f} MiB beside the weights; raise it, or lower kv_tokens"
        )
    context, spare = min(context, pages * page_size), free_bytes - needed
    return Limits(settings.max_batch, context, page_size, pages, settings.prefill_chunk, needed, spare)
