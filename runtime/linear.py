"""The kinds of layer that tensor parallelism cuts differently."""

from collections.abc import Mapping

import torch
from torch import Tensor

from omnihal.platforms.ops.projection import Norm
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.cut import Cut
from omnihal.runtime.weights import Weights


class ColumnLinear:
    """Projections of one input, stacked into one product. A shard holds some outputs of each."""

    def __init__(
        self,
        weights: Weights,
        ops: OpTable,
        inputs: int,
        parts: Mapping[str, int],
        bias: bool = False,
        gated: bool = False,
        unit: int = 1,
    ) -> None:
        """`parts` has each projection's name and width. Gated, the first of two gates the second.

        No shard divides a `unit` of outputs, such as a head.
        """

        def take(kind: str, *rest: int) -> Tensor:
            shares = [
                (weights / name).take(kind, size, *rest, cut=Cut.even(weights.shards, 0, size, unit))
                for name, size in parts.items()
            ]
            return shares[0] if len(shares) == 1 else torch.cat(shares)

        self._ops, self._gated = ops, gated
        self.weight = take("weight", inputs)
        self.bias = take("bias") if bias else None

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        return self._ops.project(x, self.weight, self.bias, norm=norm, gated=self._gated)


class RowLinear:
    """A projection that adds to a residual.

    A shard holds some inputs, and the ranks sum their results. So the bias and the residual, which only one
    rank may add, enter here and nowhere else.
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

        def take(name: str, *shape: int, cut: Cut | None = None) -> Tensor:
            if scale is None:
                return weights.take(name, *shape, cut=cut)
            exact = weights.take(name, *shape, dtype=torch.float32, cut=cut)
            return (exact * (scale[:, None] if len(shape) == 2 else scale)).to(weights.dtype)

        self._ops, self._shards = ops, weights.shards
        self.weight = take("weight", outputs, inputs, cut=Cut.even(weights.shards, 1, inputs))
        self.bias = take("bias", outputs) if bias else None

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        if self._shards.rank:
            return self._shards.sum(self._ops.project(x, self.weight))
        return self._shards.sum(self._ops.project(x, self.weight, self.bias, residual=residual))


class TokenTable:
    """A row for each token: an embedding, a head, or both. A shard holds a run of the rows."""

    def __init__(self, weights: Weights, ops: OpTable, vocabulary: int, width: int) -> None:
        self._ops, self._shards = ops, weights.shards
        rows = -(-vocabulary // self._shards.size)
        # The last runs are moved back to lie inside the table, so that every rank has the same shapes.
        self._starts = [min(rank * rows, vocabulary - rows) for rank in range(self._shards.size)]
        start = self._starts[self._shards.rank]
        cut = Cut(0, start, start + rows) if rows < vocabulary else None
        self.weight = weights.take("weight", vocabulary, width, cut=cut)
        self._tables = self.weight[None]

    def embed(self, ids: Tensor) -> Tensor:
        """[tokens, width], from ids [tokens, 1]. The row of -1 is 0."""
        if self._shards.size == 1:
            return self._ops.embed(self._tables, ids)
        rank, rows = self._shards.rank, len(self.weight)
        elsewhere = (ids < rank * rows) | (ids >= (rank + 1) * rows)
        local = (ids - self._starts[rank]).masked_fill(elsewhere, -1)
        return self._shards.sum(self._ops.embed(self._tables, local))

    def logits(self, hidden: Tensor, norm: Norm) -> Tensor:
        """[tokens, vocabulary], the same on every rank."""
        logits = self._ops.project(hidden, self.weight, norm=norm)
        if self._shards.size == 1:
            return logits
        runs, rows = self._shards.gather(logits), len(self.weight)
        return torch.cat([runs[rank, :, rank * rows - at :] for rank, at in enumerate(self._starts)], dim=1)
