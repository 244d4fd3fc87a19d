"""Float32 products as tensor cores compute them: from factors that keep ten bits of mantissa."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm", "convolution"})
_DROPPED_BITS = 13


def run_rounded(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return run(*map(_rounded, args), **kwargs)


def _rounded(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.dtype != torch.float32:
        return value
    bits = value.view(torch.int32) + (1 << _DROPPED_BITS - 1)
    return (bits & -(1 << _DROPPED_BITS)).view(torch.float32)
