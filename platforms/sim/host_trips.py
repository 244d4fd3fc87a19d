"""Which ops make the host wait for the device, openly or not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Test = Callable[..., str | None]
"""Given an op's arguments, names what involves the host, or gives None."""

INDEXING = frozenset({"index", "_index_put_impl_", "index_put_", "index_put"})


def _indexing(tensor: Tensor, indices: list[Tensor | None], *rest: object, **options: object) -> str | None:
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            return "indexing with a mask"
        if index is not None and index.is_cpu:
            return "indexing with a host tensor"
    return None


def _repeat_interleave(*args: object, output_size: int | None = None) -> str | None:
    return "repeat_interleave without output_size" if output_size is None else None


def open_wait(name: str, op: Any) -> Test | None:
    """For ops whose result or shape the host must read, on any device."""
    if name in INDEXING:
        return _indexing
    if name == "repeat_interleave":
        return _repeat_interleave
    if name == "_local_scalar_dense":
        return lambda *args: "reading a value, as item() and bool() do,"
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
        return lambda *args, **kwargs: name
    return None


def hidden_trip(name: str) -> Test | None:
    """For ops that stay on the device with CUDA, and go through the host with MUSA."""

    def by_operand(*args: object, **kwargs: object) -> str | None:
        for operand in args:
            if isinstance(operand, Tensor) and operand.dtype in _HOST_OPERANDS and not operand.is_cpu:
                return f"{name} with a {operand.dtype} operand"
        return None

    if name in ("mul", "mul_", "div", "div_"):
        return by_operand
    if name in ("multinomial", "stft", "log", "log_"):
        return lambda *args, **kwargs: name
    return None


_HOST_OPERANDS = (torch.bool, torch.float64)
