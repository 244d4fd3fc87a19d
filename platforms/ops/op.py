"""The declaration of an op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from omnihal.platforms.ops.random_tensors import RandomTensors

LARGEST_BUCKET = 4096


class Runner(Protocol):
    def __call__(self, op: "Op", *arguments: Any) -> Tensor: ...


def _nothing(*arguments: Any) -> Sequence[Tensor]:
    return ()


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    definition: Callable[..., Tensor]
    """Plain PyTorch that is safe to capture."""
    spec: Callable[..., Any]
    """From a call's arguments, the named tuple (dtype, sizes, token bucket) that a kernel is chosen for."""
    sample: Callable[[Any, RandomTensors], tuple[Any, ...]]
    """Arguments for a spec. Their shapes, and all but tensors and lists, depend on the spec alone."""
    examples: tuple[Any, ...]
    """Specs for reports and checks, in float32: sizes that real models have, and awkward ones."""
    roundings: float
    """The relative error allowed in 16 bits, in units of the dtype's largest rounding error."""
    writes: Callable[..., Sequence[Tensor]] = _nothing
    """The arguments that a call changes in place."""
    fuses: bool = False
    """The definition takes a `Runner` first and calls smaller ops, so their kernels serve this op too."""
    hides_errors: bool = True
    """A sample's outliers may hide small errors in all its rows, so it cannot stand in for a plain one."""

    def reference(self, *arguments: Any) -> Tensor:
        return self.definition(run_reference, *arguments) if self.fuses else self.definition(*arguments)

    def tolerance(self, dtype: torch.dtype) -> float:
        """The largest |result - reference| / |reference|. TF32 lands near 3e-4, and so fails."""
        return 2e-5 if dtype == torch.float32 else self.roundings * torch.finfo(dtype).eps / 2


def run_reference(op: Op, *arguments: Any) -> Tensor:
    return op.reference(*arguments)


def may_be_captured(spec: Any) -> bool:
    """A whole batch never is, so its kernels may read the lengths on the host."""
    return not getattr(spec, "whole", False)


def describe_sizes(spec: Any) -> str:
    return " ".join(f"{name}={value}" for name, value in spec._asdict().items() if name != "dtype" and value)


def bucket(count: int) -> int:
    """The next power of two. The largest bucket stands for every count above it too."""
    return min(1 << (count - 1).bit_length(), LARGEST_BUCKET)


def size_field(spec: Any) -> str:
    """The spec's bucket that grows with a batch."""
    return next(name for name in ("tokens", "sequences", "rows") if name in spec._fields)


def awkward(size: int) -> int:
    """A count in a bucket that does not fill it. The largest has no top, so its sample is the cheapest."""
    if size == LARGEST_BUCKET:
        return size // 2 + 1
    return size - 1 if size > 2 else size
