"""torch's scaled dot-product attention, which each backend fuses in its own way."""

import torch.nn.functional as F
from torch import Tensor

from omnihal.platforms.kernel import Kernel


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    batch, rows, heads, dim = q.shape
    k, v, mask = k.transpose(1, 2), v.transpose(1, 2), mask[:, None]
    if rows == 1:  # A group's heads become the rows of one head, which reads K and V once.
        out = F.scaled_dot_product_attention(q.view(batch, k.shape[1], -1, dim), k, v, mask)
        return out.reshape(batch, 1, heads, dim)
    return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, enable_gqa=True).transpose(1, 2)


SDPA = Kernel("torch sdpa", attention)
