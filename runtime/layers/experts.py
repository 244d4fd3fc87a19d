"""A layer's mixture of experts.

Expert parallelism gives a rank a run of the experts, and tensor parallelism some of each one's inner width.
Every rank has every token, so none is dispatched: a rank runs its own experts, and one sum combines them.
"""

from dataclasses import dataclass

from torch import Tensor

from omnihal.platforms.ops.experts import Routing
from omnihal.platforms.ops.projection import Norm
from omnihal.platforms.ops.quantised_weight import Weight
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.distributed.ranks import Group
from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.layers.linear import stack
from omnihal.runtime.loading.fused_experts import one_by_one
from omnihal.runtime.loading.shard import Shard
from omnihal.runtime.loading.weights import Weights


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    chosen: int
    """How many experts each token takes."""
    inner: int
    renormalise: bool
    """The shares of a token's experts add up to 1."""
    layers: frozenset[int]
    """Those that have experts. The others have a dense MLP."""


class Experts:
    def __init__(self, config: ExpertsConfig, weights: Weights, ops: OpTable, width: int) -> None:
        self._config, self._ops, self._shards = config, ops, weights.shards
        self.router = weights.take("gate.weight", config.count, width)
        sizes = config.count, width, config.inner
        self._first, self.gate_up, self.down = read_experts(weights / "experts", *sizes)

    def route(self, x: Tensor, norm: Norm) -> Routing:
        logits = self._ops.project(x, self.router, norm=norm)
        routing = self._ops.route(logits, self._config.chosen, self._config.renormalise)
        self._ops.note_routes(routing.ids)
        return routing

    def __call__(self, x: Tensor, norm: Norm, routing: Routing) -> Tensor:
        """`x` plus its experts' results. The ranks sum theirs, so only the first adds `x`."""
        if self._first:
            routing = routing._replace(ids=routing.ids - self._first)
        residual = None if self._shards.rank else x
        return self._shards.sum(self._ops.experts(x, norm, routing, self.gate_up, self.down, residual))


def read_experts(weights: Weights, count: int, width: int, inner: int) -> tuple[int, Weight, Weight]:
    """The id of this rank's first expert, and its share of the two stacks that the op takes."""
    each, runs = one_by_one(weights, count, width, inner), weights.expert_parallel
    run, piece = divmod(weights.shards.rank, pieces := weights.shards.size // runs)
    own = range(count * run // runs, count * (run + 1) // runs)
    each.leave_to_other_ranks(*(id for id in range(count) if id not in own))
    rows, columns = (Shard.even(Group(piece, pieces), axis, inner) for axis in (0, 1))
    names = [f"{id}.{part}_proj.weight" for id in own for part in ("gate", "up")]
    gate_up = _stacked(each, names, (inner, width), rows)
    down = _stacked(each, [f"{id}.down_proj.weight" for id in own], (width, inner), columns)
    return own.start, gate_up, down


def _stacked(weights: Weights, names: list[str], shape: tuple[int, int], shard: Shard | None) -> Weight:
    for name in (weights.prefix + name for name in names):
        if name in weights.packed and weights.adapter and weights.adapter.changes(name):
            raise CheckpointError(
                f"the adapter changes {name}, an expert that is stored quantised; "
                "load the 16-bit checkpoint with this adapter, and set quantize"
            )
    return stack([weights.matrix(name, *shape, shard) for name in names], weights.dtype)
