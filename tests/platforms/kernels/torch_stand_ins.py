"""CPU kernels for torch's CUDA attention ops, so that calls go through the installed torch's own schemas."""

import torch


def _attend(q, k, v, left=-1, right=-1):
    """[rows, heads, dim] on [keys, kv_heads, dim]. A row that sees no key gives zeros."""
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[-1] % 8 == 0
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    ahead = torch.arange(len(k)) - (torch.arange(len(q)) + len(k) - len(q))[:, None]
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)
    weights = weights.to(q.dtype).float()  # The real kernels multiply them in 16 bits.
    return torch.einsum("hqk,khd->qhd", weights, v).to(q.dtype)


def _flash(q, k, v, q_starts, k_starts, most_q, most_k, dropout, causal, debug, **options):
    lengths, table = options["seqused_k"], options.get("block_table")
    assert q_starts.dtype == k_starts.dtype == lengths.dtype == torch.int32
    assert len(q_starts) == len(k_starts) == len(lengths) + 1
    assert k.dim() == 3 if table is None else k.shape[1] % 256 == 0 and table.dtype == torch.int32
    left, right = options["window_size_left"], 0 if causal else options["window_size_right"]
    out = torch.zeros_like(q)
    for at, length in enumerate(lengths.tolist()):
        if table is None:
            keys, values = k[k_starts[at] :], v[k_starts[at] :]
        else:
            keys, values = k[table[at]].flatten(0, 1), v[table[at]].flatten(0, 1)
        rows, used = slice(q_starts[at], min(q_starts[at + 1], q_starts[at] + most_q)), min(length, most_k)
        out[rows] = _attend(q[rows], keys[:used], values[:used], left, right)
    return out, *(torch.zeros(1) for _ in range(4))


def _cudnn(q, k, v, bias, log_sum_exp):
    assert bias is None and k.shape[2] > 1
    out = torch.stack([_attend(*(x.transpose(0, 1) for x in one)) for one in zip(q, k, v, strict=True)])
    unused = [torch.zeros(1) for _ in range(6)]
    return out.transpose(1, 2), *unused[:3], q.shape[2], k.shape[2], *unused[3:]


def install():
    """They serve for as long as the result is kept."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention", _cudnn, "CPU")
    return library
