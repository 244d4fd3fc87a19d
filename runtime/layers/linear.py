"""The kinds of layer that tensor parallelism cuts differently. Their matrices may be quantised."""

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from omnihal.platforms.ops.projection import SWIGLU, Norm
from omnihal.platforms.ops.quantised_weight import Weight, concatenate
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.loading.lora import LowRank
from omnihal.runtime.loading.shard import Shard
from omnihal.runtime.loading.weights import Weights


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
        shares = [
            (weights / name, size, Shard.even(weights.shards, 0, size, unit)) for name, size in parts.items()
        ]
        taken = [part.matrix_and_update("weight", size, inputs, shard) for part, size, shard in shares]
        self._ops, self._gated = ops, gated
        self.weight = stack([weight for weight, _ in taken], weights.dtype)
        self._update = _stack_updates(taken)
        self.form = form(self.weight, self._update)
        self.bias = None
        if bias:
            self.bias = torch.cat([part.take("bias", size, shard=shard) for part, size, shard in shares])

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        ops = self._ops
        if self._update is None:
            return ops.project(x, self.weight, self.bias, norm=norm, gated=self._gated)
        x = x if norm is None else ops.rms_norm(x, norm)
        y = _updated(ops, ops.project(x, self.weight, self.bias), x, self._update)
        return ops.run(SWIGLU, y) if self._gated else y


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

        def take(name: str, *shape: int, shard: Shard | None = None) -> Tensor:
            if scale is None:
                return weights.take(name, *shape, shard=shard)
            exact = weights.take(name, *shape, dtype=torch.float32, shard=shard)
            return (exact * (scale[:, None] if len(shape) == 2 else scale)).to(weights.dtype)

        self._ops, self._shards, shard = ops, weights.shards, Shard.even(weights.shards, 1, inputs)
        if scale is None:
            self.weight, self._update = weights.matrix_and_update("weight", outputs, inputs, shard)
        else:
            self.weight, self._update = take("weight", outputs, inputs, shard=shard), None
        self.form = form(self.weight, self._update)
        self.bias = take("bias", outputs) if bias else None

    def __call__(self, x: Tensor, residual: Tensor, overwrite: bool = False) -> Tensor:
        """With `overwrite`, the result may take the residual's memory."""
        if self._shards.rank:
            y = self._ops.project(x, self.weight)
        elif overwrite:
            y = self._ops.add_projection(residual, x, self.weight, self.bias)
        else:
            y = self._ops.project(x, self.weight, self.bias, residual=residual)
        return self._shards.sum(y if self._update is None else _updated(self._ops, y, x, self._update))


class TokenTable:
    """A row for each token: an embedding, a head, or both. A shard holds a run of the rows."""

    def __init__(
        self, weights: Weights, ops: OpTable, vocabulary: int, width: int, embeds: bool = True
    ) -> None:
        """One that never `embeds` may be quantised."""
        self._ops, self._shards = ops, weights.shards
        rows = -(-vocabulary // self._shards.size)
        # The last runs are moved back to lie inside the table, so that every rank has the same shapes.
        self._starts = [min(rank * rows, vocabulary - rows) for rank in range(self._shards.size)]
        start = self._starts[self._shards.rank]
        shard = Shard(0, start, start + rows) if rows < vocabulary else None
        self._rows = rows
        self.weight: Weight
        if embeds:
            self.weight = table = weights.take("weight", vocabulary, width, shard=shard)
            self._tables = table[None]
        else:
            self.weight = weights.matrix("weight", vocabulary, width, shard)

    def embed(self, ids: Tensor) -> Tensor:
        """[tokens, width], from ids [tokens, 1]. The row of -1 is 0."""
        if self._shards.size == 1:
            return self._ops.embed(self._tables, ids)
        rank, rows = self._shards.rank, self._rows
        elsewhere = (ids < rank * rows) | (ids >= (rank + 1) * rows)
        local = (ids - self._starts[rank]).masked_fill(elsewhere, -1)
        return self._shards.sum(self._ops.embed(self._tables, local))

    def logits(self, hidden: Tensor, norm: Norm | None) -> Tensor:
        """[tokens, vocabulary], the same on every rank."""
        logits = self._ops.project(hidden, self.weight, norm=norm)
        if self._shards.size == 1:
            return logits
        runs, rows = self._shards.gather(logits), self._rows
        return torch.cat([runs[rank, :, rank * rows - at :] for rank, at in enumerate(self._starts)], dim=1)


def stack(matrices: Sequence[Weight], dtype: torch.dtype) -> Weight:
    """Their rows, as one matrix. Where a checkpoint quantises them differently, it is dequantised."""
    if len({None if isinstance(matrix, Tensor) else matrix.layout for matrix in matrices}) > 1:
        matrices = [matrix if isinstance(matrix, Tensor) else matrix.dequantise(dtype) for matrix in matrices]
    return concatenate(matrices)


def form(weight: Weight, update: LowRank | None = None) -> Hashable:
    """What decides a matrix's kernels, beside its shape. Ranks must agree on it, so it has no group size."""
    if isinstance(weight, Tensor):
        return update and len(update.down)
    return weight.layout, weight.scales.dtype, weight.zeros is None, update and len(update.down)


def _stack_updates(parts: Sequence[tuple[Weight, LowRank | None]]) -> LowRank | None:
    """Each part's update reaches only its own rows."""
    if not (downs := [update.down for _, update in parts if update]):
        return None
    up = downs[0].new_zeros(sum(weight.shape[0] for weight, _ in parts), sum(map(len, downs)))
    row = column = 0
    for weight, update in parts:
        if update:
            up[row : row + len(update.up), column : column + len(update.down)].copy_(update.up)
            column += len(update.down)
        row += weight.shape[0]
    return LowRank(up, torch.cat(downs))


def _updated(ops: OpTable, y: Tensor, x: Tensor, update: LowRank) -> Tensor:
    return ops.project(ops.project(x, update.down), update.up, residual=y)
