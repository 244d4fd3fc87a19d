"""Plain-torch stand-ins for releases of flash-attn and MATE.

Each has its release's parameters for lengths, tables and windows, in their order, and its rules and form
of result. Of the other parameters it keeps those that shift positions or mark a release.
"""

import functools
import inspect
import sys
from types import ModuleType

import torch

KVCACHE, VARLEN = "flash_attn_with_kvcache", "flash_attn_varlen_func"
MODULES = (
    "flash_attn",
    "flash_attn.cute",
    "flash_attn_interface",
    "flash_attn_3",
    "flash_attn_3.flash_attn_interface",
    "mate",
    "mate.mha_interface",
)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _attend(q, keys, values, table, starts, lengths, given, tile):
    """Packed queries on pages. Reads nothing on the host, so a graph can hold it.

    Values are read in whole tiles, and those past the length get a weight of zero.
    """
    token = torch.arange(q.shape[0], device=q.device)
    owner = (token[:, None] >= starts[1:]).sum(1)
    length = lengths.index_select(0, owner)[:, None]
    position = length - (starts[1:].index_select(0, owner) - token)[:, None]
    pages = table.index_select(0, owner).flatten()
    k, v = (
        cache.index_select(0, pages)
        .view(len(q), -1, *cache.shape[2:])[:, : given.get("max_seqlen_k")]
        .float()
        for cache in (keys, values)
    )
    at = torch.arange(k.shape[1], device=q.device)
    seen = at <= position if given.get("causal") else at < length
    left = given.get("window_size", (-1, -1))[0]
    if left >= 0:
        seen = seen & (at >= position - left)
    v = v.masked_fill((at // tile * tile >= length)[..., None, None], 0)
    grouped = q.float().view(len(q), k.shape[2], -1, q.shape[2])
    scores = grouped @ k.permute(0, 2, 3, 1) * given.get("softmax_scale", q.shape[2] ** -0.5)
    hidden = ~seen[:, None, None]
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)
    return (weights @ v.transpose(1, 2)).reshape(q.shape).to(q.dtype)


def _exact(page_size):
    return 1


def _tiles_inside_pages(page_size):
    """flash-attn 3 and 4 copy whole tiles from a page that holds some, and gather from any other."""
    return 128 if page_size % 128 == 0 else 1


def _tiles_across_pages(page_size):
    """MATE follows the table to the end of the tile."""
    return 64


def function(
    required, optional, pages=1, pair=False, paging=True, reads_host=False, tile=_tiles_inside_pages
):
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(name, kind) for name in required.split()]
        + [inspect.Parameter(name, kind, default=None) for name in optional.split()]
    )

    def call(*arguments, **keywords):
        given = signature.bind(*arguments, **keywords).arguments
        q, keys, values = list(given.values())[:3]
        table = given.get("page_table", given.get("block_table"))
        _require(paging, "this build does not support paged KV")
        _require(q.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16 are supported")
        _require(keys.shape[1] % pages == 0, f"the page size must be divisible by {pages}")
        _require(not {"page_table", "cu_seqlens_k"} <= set(given), "page_table excludes cu_seqlens_k")
        if "cu_seqlens_q" in given:
            starts, packed = given["cu_seqlens_q"], q
            _require(q.dim() == 3, "packed queries have three dimensions")
            _require(given.get("max_seqlen_q", len(q)) * len(table) >= len(q), "max_seqlen_q is too small")
        else:
            _require(q.dim() == 4, "batched queries have four dimensions")
            starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * q.shape[1]
            packed = q.flatten(0, 1)
        if "cu_seqlens_k" in given:
            lengths = given["cu_seqlens_k"][1:] - given["cu_seqlens_k"][:-1]
        else:
            lengths = given.get("cache_seqlens", given.get("seqused_k"))
        _require(table.dtype == starts.dtype == lengths.dtype == torch.int32, "indices must be int32")
        if reads_host:
            _require(lengths.max().item() <= table.shape[1] * keys.shape[1], "the table is too narrow")
        out = _attend(packed, keys, values, table, starts, lengths, given, tile(keys.shape[1])).view(q.shape)
        return (out, torch.zeros(len(packed), device=q.device)) if pair else out

    call.__signature__ = signature
    return call


CACHED = "q k_cache v_cache"
PACKED = "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
MASKING = "softmax_scale causal window_size"
_CACHE_2 = "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx"
_CACHE_3 = (
    "k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table cu_seqlens_q "
    f"cu_seqlens_k_new max_seqlen_q {MASKING}"
)
_LATE_CACHE_3 = f"{_CACHE_3} attention_chunk softcap scheduler_metadata num_splits return_softmax_lse"
_PACKED_3 = f"seqused_q seqused_k {MASKING} softcap"


_exact_function = functools.partial(function, tile=_exact)


def _flash_2(**kvcache):
    return {
        KVCACHE: _exact_function(
            CACHED, f"{_CACHE_2} cache_leftpad block_table {MASKING} softcap", 256, **kvcache
        ),
        VARLEN: _exact_function(
            PACKED, f"dropout_p {MASKING} softcap alibi_slopes deterministic block_table", 256
        ),
    }


def _flash_3(pair=False, **kvcache):
    return {
        KVCACHE: function(CACHED, _LATE_CACHE_3, **kvcache),
        VARLEN: function(PACKED, _PACKED_3, pair=pair),
    }


def _flash_4(optional, pages=1):
    return {"flash_attn.cute": {VARLEN: function("q k v", f"{optional} page_table {MASKING}", pages, True)}}


RELEASES = {
    "FA2 without pages": {
        "flash_attn": {
            KVCACHE: function(CACHED, f"{_CACHE_2} {MASKING}"),
            VARLEN: function(PACKED, f"dropout_p {MASKING}"),
        }
    },
    "FA2 2.5.0": {
        "flash_attn": {
            KVCACHE: _exact_function(CACHED, f"{_CACHE_2} block_table {MASKING}", 256),
            VARLEN: function(PACKED, f"dropout_p {MASKING} alibi_slopes deterministic"),
        }
    },
    "FA2 2.6.3": {"flash_attn": _flash_2()},
    "FA2 2.8.3": {"flash_attn": _flash_2()},
    "FA2 main": {"flash_attn": _flash_2(reads_host=True)},
    "FA3 2.7.2": {
        "flash_attn_interface": {
            KVCACHE: function(CACHED, f"cache_seqlens cache_batch_idx {MASKING} num_splits"),
            VARLEN: function(PACKED, f"{MASKING} deterministic seqused_q seqused_k block_table", 256, True),
        }
    },
    "FA3 2.7.4": {
        "flash_attn_interface": {
            KVCACHE: function(CACHED, f"{_CACHE_3} softcap num_splits return_softmax_lse", 256),
            VARLEN: function(
                "q k v cu_seqlens_q cu_seqlens_k seqused_q seqused_k max_seqlen_q max_seqlen_k",
                MASKING,
                pair=True,
            ),
        }
    },
    "FA3 2.8.1": {"flash_attn_interface": _flash_3(pair=True)},
    "FA3 2.8.3": {"flash_attn_interface": _flash_3()},
    "FA3 as a package": {"flash_attn_3.flash_attn_interface": _flash_3()},
    "FA3 without paging": {"flash_attn_interface": _flash_3(paging=False)},
    "FA4 old": _flash_4("cu_seqlens_q cu_seqlens_k seqused_q seqused_k", pages=128),
    "FA4 beta27": _flash_4("qv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k"),
    "MATE 0.1.3": {"mate.mha_interface": _flash_3(tile=_tiles_across_pages), "flash_attn": _flash_3()},
    "MATE 0.2.2": {
        "mate.mha_interface": {
            KVCACHE: function(CACHED, _LATE_CACHE_3, tile=_tiles_across_pages),
            VARLEN: function("q k v", f"cu_seqlens_q cu_seqlens_k seqused_k page_table {MASKING}"),
        },
        "flash_attn_interface": _flash_3(),
    },
    "MATE without windows": {
        "mate.mha_interface": {KVCACHE: function(CACHED, "cache_seqlens page_table causal softmax_scale")}
    },
}


def install(monkeypatch, *releases):
    """Makes these releases importable, and hides every other attention library."""
    for name in MODULES:
        monkeypatch.setitem(sys.modules, name, None)
    for release in releases:
        for path, functions in RELEASES[release].items():
            for name in (path.partition(".")[0], path):
                sys.modules[name] = sys.modules[name] or ModuleType(name)
            vars(sys.modules[path]).update(functions)
