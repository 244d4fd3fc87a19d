"""The aten ops that a text model needs and the backend lacks, built from ones that it has."""

import torch
from torch import Tensor


def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    # The backend indexes only the first dimension.
    return x.transpose(0, dim)[index].transpose(0, dim).contiguous()


def index_copy_(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    shape = [1] * source.dim()
    shape[dim] = -1
    # The backend has no scatter in place, so each write copies the whole target.
    return x.copy_(x.scatter(dim, index.view(shape).expand(source.shape), source))


def register_missing_ops() -> torch.library.Library:
    """The ops stay registered while the result lives."""
    library = torch.library.Library("aten", "IMPL", "PrivateUse1")
    library.impl("index_select", index_select)
    library.impl("index_copy_", index_copy_)
    return library
