"""flash-attn 2, 3 and 4 and Moore Threads' MATE, as candidates for `paged_attention`.

None of these libraries has been run with this module: it is tested against stand-ins that have each
version's signature. Selection compares a candidate with the reference on the device, eagerly and in a
graph, before it serves. That also turns away what no signature shows: a build without paging or without
code for this card, and a read of the lengths on the host.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.platforms.errors import describe
from omnihal.platforms.fallbacks import warn_once
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.ops.attention import PagedSpec
from omnihal.platforms.ops.paged_batch import KVCache, PagedBatch
from omnihal.platforms.optional_import import import_optional

_KVCACHE, _VARLEN = "flash_attn_with_kvcache", "flash_attn_varlen_func"
_Parameters = Mapping[str, inspect.Parameter]

_SMALLEST_TILE = 64
"""Tokens. flash-attn 3 and 4 copy a whole tile of values where it lies in one page, and MATE always does."""


@dataclass(frozen=True)
class _Limits:
    oldest: tuple[int, int]
    newest: tuple[int, int] | None
    head_dim: int
    page_size: int = 1
    larger_pages: bool = True
    """It takes the multiples of `page_size` too."""
    whole_pages_from: int | None = _SMALLEST_TILE


@dataclass(frozen=True)
class _Library:
    name: str
    distribution: str
    modules: tuple[str, ...]
    functions: tuple[str, ...]
    """Best first. Each one that takes a page table is a candidate."""
    limits: Callable[[_Parameters], _Limits]
    """Releases are told apart by their signatures, because their version strings are not reliable."""


def _flash_3_limits(parameters: _Parameters) -> _Limits:
    # Ampere and Ada came with `page_table`. Releases without `scheduler_metadata` promise only pages of 256.
    oldest = (8, 0) if "page_table" in parameters else (9, 0)
    return _Limits(oldest, (9, 0), 256, page_size=1 if "scheduler_metadata" in parameters else 256)


def _flash_4_limits(parameters: _Parameters) -> _Limits:
    # Larger heads have rules of their own on each architecture.
    if "max_seqlen_q" in parameters:
        return _Limits((9, 0), (11, 9), 128)
    return _Limits((10, 0), (10, 9), 128, page_size=128, larger_pages=False)


# The vendor comes first, because MATE's wrappers install under the module names of flash-attn 2 and 3.
_LIBRARIES = {
    "cuda": (
        _Library(
            "flash-attn 3",
            "flash_attn_3",
            ("flash_attn_interface", "flash_attn_3.flash_attn_interface"),
            (_KVCACHE, _VARLEN),
            _flash_3_limits,
        ),
        # From 2.8.4 its kvcache function reads the lengths on the host. Varlen can always be captured.
        _Library(
            "flash-attn 2",
            "flash-attn",
            ("flash_attn",),
            (_VARLEN, _KVCACHE),
            lambda parameters: _Limits((8, 0), None, 256, page_size=256, whole_pages_from=None),
        ),
        _Library("flash-attn 4", "flash-attn-4", ("flash_attn.cute",), (_VARLEN,), _flash_4_limits),
    ),
    "musa": (
        _Library(
            "mate",
            "mate",
            ("mate.mha_interface",),
            (_KVCACHE,),
            # With smaller pages it is slower, and its last tile reaches into other sequences' pages.
            lambda parameters: _Limits((3, 1), (3, 1), 512, page_size=_SMALLEST_TILE),
        ),
    ),
}


@dataclass(frozen=True)
class _EntryPoint:
    """A library's function, and how this release of it is called."""

    vendor: str
    function: Callable[..., Any]
    parameters: _Parameters
    table: str
    lengths: str
    limits: _Limits

    def declines(self, spec: PagedSpec) -> str | None:
        limits = self.limits
        major, minor = getattr(torch, self.vendor).get_device_capability()
        if not limits.oldest <= (major, minor) <= (limits.newest or (major, minor)):
            return f"has no paged attention for architecture {major}.{minor}"
        if spec.head_dim % 8 or spec.head_dim > limits.head_dim:
            return f"takes head sizes that are multiples of 8, up to {limits.head_dim}"
        if not limits.larger_pages and spec.page_size != limits.page_size:
            return f"needs pages of exactly {limits.page_size} tokens"
        if not (spec.causal or (spec.whole and spec.window is None)):
            return "takes only causal batches, and whole ones without a window"
        if spec.window is not None and "window_size" not in self.parameters:
            return "has no sliding window"
        return None

    def run(self, q: Tensor, cache: KVCache, batch: PagedBatch) -> Tensor:
        # `causal` aligns to the bottom right, as a batch does: padding first, and the newest row last.
        (tokens, heads, dim), (sequences, width) = q.shape, batch.table.shape
        rows = tokens // sequences
        keywords: dict[str, object] = {self.table: batch.table, "softmax_scale": dim**-0.5}
        keywords["causal"] = not batch.whole
        if cache.window is not None:
            keywords["window_size"] = (cache.window - 1, 0)
        if self.lengths == "cu_seqlens_k":
            keywords[self.lengths] = F.pad(batch.lengths.cumsum(0, dtype=torch.int32), (1, 0))
        else:
            keywords[self.lengths] = batch.lengths
        if self.lengths == "cache_seqlens":
            q = q.view(sequences, rows, heads, dim)
        else:
            keywords["cu_seqlens_q"] = torch.arange(0, tokens + 1, rows, dtype=torch.int32, device=q.device)
            if "max_seqlen_q" in self.parameters:  # A graph freezes these, so they come from shapes alone.
                keywords.update(max_seqlen_q=rows, max_seqlen_k=width * cache.keys.shape[1])
        result = self.function(q, cache.keys, cache.values, **keywords)
        return (result if isinstance(result, Tensor) else result[0]).reshape(tokens, heads * dim)


def flash_attention_kernels(op: str, vendor: Literal["cuda", "musa"]) -> Sequence[Kernel]:
    """Candidates for an op, best first. A library that cannot serve is there too, as an absent kernel."""
    if op != "paged_attention":
        return ()
    return tuple(kernel for library in _LIBRARIES[vendor] for kernel in _candidates(library, vendor))


def _candidates(library: _Library, vendor: str) -> list[Kernel]:
    version = _version(library)
    try:
        module = next(filter(None, map(import_optional, library.modules)), None)
        if module is None:
            return [Kernel.absent(library.name, "not installed")]
        functions = {name: getattr(module, name) for name in library.functions if hasattr(module, name)}
        entries = {name: _entry_point(library, vendor, function) for name, function in functions.items()}
    except Exception as error:
        if version:  # flash-attn 2 ships the modules of 4, without what those need.
            warn_once(f"running without {library.name}: {describe(error)}")
        return [Kernel.absent(library.name, describe(error))]
    if not functions:
        return [Kernel.absent(library.name, f"{module.__name__} has no {library.functions[0]}")]
    kernels = [
        Kernel(
            f"{library.name} {'kvcache' if name == _KVCACHE else 'varlen'}",
            entry.run,
            dtypes=(torch.bfloat16, torch.float16),
            declines=entry.declines,
            native=True,
            version=version,
            page_size=entry.limits.page_size,
            follows_length=True,
            whole_pages_from=entry.limits.whole_pages_from,
        )
        for name, entry in entries.items()
        if entry is not None
    ]
    return kernels or [Kernel.absent(library.name, "this release has no paged entry point; upgrade it")]


def _entry_point(library: _Library, vendor: str, function: Callable[..., Any]) -> _EntryPoint | None:
    parameters = inspect.signature(function).parameters
    # Beside `block_table` varlen reads running totals of the lengths; beside `page_table` it refuses them.
    for table, packed_lengths in (("page_table", "seqused_k"), ("block_table", "cu_seqlens_k")):
        for lengths in ("cache_seqlens", packed_lengths):
            if table in parameters and lengths in parameters:
                return _EntryPoint(vendor, function, parameters, table, lengths, library.limits(parameters))
    return None


def _version(library: _Library) -> str:
    """Empty where pip knows nothing of it."""
    try:
        return metadata.version(library.distribution)
    except metadata.PackageNotFoundError:
        return ""
