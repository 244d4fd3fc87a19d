"""Linear layers, in the two kinds that tensor parallelism cuts differently."""

from collections.abc import Mapping

import torch
from torch import Tensor

from omnihal.platforms.ops.projection import Norm
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.weights import Weights


class ColumnLinear:
    """Projections of one input, stacked into one product. A shard would hold some outputs of each."""

    def __init__(
        self,
        weights: Weights,
        ops: OpTable,
        inputs: int,
        parts: Mapping[str, int],
        bias: bool = False,
        gated: bool = False,
    ) -> None:
        """`parts` has each projection's name and width. Gated, the first of two gates the second."""
        self._ops, self._gated = ops, gated
        self.weight = _stack([(weights / name).take("weight", size, inputs) for name, size in parts.items()])
        self.bias = (
            _stack([(weights / name).take("bias", size) for name, size in parts.items()]) if bias else None
        )

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        return self._ops.project(x, self.weight, self.bias, norm=norm, gated=self._gated)


class RowLinear:
    """A projection that adds to a residual.

    A shard would hold some inputs, and the ranks would sum their results. So the bias and the residual,
    which only one rank may add, enter here and nowhere else.
    """

    def __init__(
        self,
        weights: Weights,
        ops: OpTable,
        inputs: int,
        outputs: int,
        bias: bool = False,
        scale: Tensor | None = None,
    ) -> None:
        """`scale`, float32 [outputs], multiplies the projection. It is folded into the weights."""

        def take(name: str, *shape: int) -> Tensor:
            if scale is None:
                return weights.take(name, *shape)
            exact = weights.take(name, *shape, dtype=torch.float32)
            return (exact * (scale[:, None] if len(shape) == 2 else scale)).to(weights.dtype)

        self._ops = ops
        self.weight = take("weight", outputs, inputs)
        self.bias = take("bias", outputs) if bias else None

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._ops.project(x, self.weight, self.bias, residual=residual)


def _stack(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
