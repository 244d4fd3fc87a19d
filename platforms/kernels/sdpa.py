"""torch's scaled dot-product attention, which each backend fuses in its own way."""

import torch.nn.functional as F
from torch import Tensor

from omnihal.platforms.kernel import Kernel
from omnihal.platforms.ops.attention import in_row_blocks


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    batch, rows, heads, dim = q.shape
    if mask is not None and rows > 1:  # Some backends have no fused kernel for groups under a mask.
        return in_row_blocks(_masked, q, k, v, mask)
    # A group's heads become rows of one head, so no backend copies K and V for each of them.
    folded = q.transpose(1, 2).reshape(batch, k.shape[2], -1, dim)
    mask = None if mask is None else mask[:, None]
    out = F.scaled_dot_product_attention(folded, k.transpose(1, 2), v.transpose(1, 2), mask)
    return out.reshape(batch, heads, rows, dim).transpose(1, 2)


def _masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, mask[:, None], enable_gqa=True).transpose(1, 2)


SDPA = Kernel("torch sdpa", attention)
