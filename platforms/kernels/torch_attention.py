"""The flash and cuDNN attention kernels that come with torch's CUDA builds.

They are called by name, because `scaled_dot_product_attention` picks among them by flags of the whole
process, and has neither lengths nor a causal mask that ends at the newest key.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.platforms.kernel import Kernel
from omnihal.platforms.ops.attention import AttentionSpec, PagedSpec
from omnihal.platforms.ops.op import LARGEST_BUCKET
from omnihal.platforms.ops.paged_batch import KVCache, PagedBatch

_HALVES = (torch.bfloat16, torch.float16)
_OPEN = -1
"""A side of a window that has no limit."""


def _starts(count: int, size: int, device: torch.device) -> Tensor:
    return torch.arange(0, count * size + 1, size, dtype=torch.int32, device=device)


def _window(cache: KVCache, batch: PagedBatch, rows: int) -> tuple[int, int]:
    """The keys that a row sees to the left and right of its own. The last row's own key is the last key.

    A single row needs no causal limit, and only without one is a long context split across the chip.
    """
    if cache.window is not None:
        return cache.window - 1, 0
    return _OPEN, _OPEN if batch.whole or rows == 1 else 0


def flash_on_pages(q: Tensor, cache: KVCache, batch: PagedBatch) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    sequences, width = batch.table.shape
    rows = len(q) // sequences
    result = varlen_attn(
        q,
        cache.keys,
        cache.values,
        _starts(sequences, rows, q.device),
        F.pad(batch.lengths.cumsum(0, dtype=torch.int32), (1, 0)),
        rows,
        width * cache.keys.shape[1],  # A graph freezes the longest length, so it comes from shapes alone.
        window_size=_window(cache, batch, rows),
        enable_gqa=True,
        seqused_k=batch.lengths,
        block_table=batch.table,
    )
    assert isinstance(result, Tensor)
    return result.reshape(len(q), -1)


def flash_on_copies(q: Tensor, cache: KVCache, batch: PagedBatch) -> Tensor:
    """Gathers each sequence's pages, and calls the op behind `varlen_attn`.

    Up to torch 2.11 only that op takes `seqused_k`, which says how much of each copy is written.
    """
    table, page_size = batch.table, cache.keys.shape[1]
    if batch.whole:
        table = table[:, : -(-max(batch.host_lengths) // page_size)]
    sequences, pages = len(table), table.reshape(-1)
    rows, room = len(q) // sequences, table.shape[1] * page_size
    left, right = _window(cache, batch, rows)
    result: Tensor = torch.ops.aten._flash_attention_forward(
        q,
        cache.keys.index_select(0, pages).flatten(0, 1),
        cache.values.index_select(0, pages).flatten(0, 1),
        _starts(sequences, rows, q.device),
        _starts(sequences, room, q.device),
        rows,
        room,
        dropout_p=0.0,
        is_causal=(left, right) == (_OPEN, 0),
        return_debug_mask=False,
        window_size_left=left,
        window_size_right=right,
        seqused_k=batch.lengths,
    )[0]
    return result.reshape(len(q), -1)


def cudnn(q: Tensor, k: Tensor, v: Tensor, mask: None) -> Tensor:
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    result: Tensor = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *heads_first, attn_bias=None, compute_log_sumexp=False
    )[0]
    return result.transpose(1, 2)


def _flash_declines(spec: PagedSpec) -> str | None:
    if spec.head_dim % 8 or spec.head_dim > 256:
        return "takes head sizes that are multiples of 8, up to 256"
    if not (spec.causal or (spec.whole and spec.window is None)):
        return "takes only causal batches, and whole ones without a window"
    if spec.whole and spec.rows == LARGEST_BUCKET:  # Only there does cuDNN's speed repay its planning.
        return "leaves the largest whole batches to the kernels of `attention`"
    return None


def _cudnn_declines(spec: AttentionSpec) -> str | None:
    if spec.head_dim % 8 or spec.head_dim > 128:
        return "takes head sizes that are multiples of 8, up to 128"
    if spec.masked or spec.rows == 1:  # Such calls change size from step to step.
        return "plans each new size for up to a second, so it takes only many rows without a mask"
    return None


_PAGED = Kernel(
    "torch flash paged",
    flash_on_pages,
    _HALVES,
    _flash_declines,
    native=True,
    page_size=256,
    follows_length=True,
)
_GATHERED = Kernel("torch flash", flash_on_copies, _HALVES, _flash_declines, native=True)
_CUDNN = Kernel("torch cudnn", cudnn, _HALVES, _cudnn_declines, native=True)


def torch_attention_kernels(op: str, capability: tuple[int, int]) -> Sequence[Kernel]:
    """Candidates for an op on an NVIDIA card, best first. Asking loads and plans nothing."""
    if op == "paged_attention":
        if capability < (8, 0):
            return (Kernel.absent(_GATHERED.provider, "needs capability 8.0"),)
        if not torch.backends.cuda.is_flash_attention_available():
            return (Kernel.absent(_GATHERED.provider, "is not in this build of torch"),)
        if torch.__version__ < "2.13":
            return Kernel.absent(_PAGED.provider, "needs torch 2.13"), _GATHERED
        return _PAGED, _GATHERED
    if op == "attention":
        if capability[0] not in (9, 10):
            return (Kernel.absent(_CUDNN.provider, "repays its planning only on capability 9.x and 10.x"),)
        if not torch.backends.cudnn.is_available():
            return (Kernel.absent(_CUDNN.provider, "is not in this build of torch"),)
        return (_CUDNN,)
    return ()
