"""The ops of one rank among several. Each rank chooses its own kernels, and none may change what runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from omnihal.platforms.ops.attention import PagedSpec
from omnihal.platforms.ops.op import Op
from omnihal.platforms.ops.packed_attention import PackedSpec
from omnihal.platforms.ops.precompile import Uncompiled
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.distributed.lockstep import Lockstep
from omnihal.runtime.distributed.ranks import Ranks


class RankOps(OpTable):
    def __init__(self, selector: Selector, lockstep: Lockstep, ranks: Ranks, compile: bool) -> None:
        super().__init__(selector)
        self._lockstep, self._ranks, self._compile = lockstep, ranks, compile
        self._answers: dict[object, bool] = {}

    def run(self, op: Op, *arguments: Any) -> Tensor:
        self._advance(op, *arguments)
        return super().run(op, *arguments)

    def _has_kernel(self, op: Op, *arguments: Any) -> bool:
        self._advance(op, *arguments)  # Asking may compile it, with no call of `run`.
        return super()._has_kernel(op, *arguments)

    def _advance(self, op: Op, *arguments: Any) -> None:
        selector = self.selector
        new = bool(selector.candidates(op)) and (op, op.spec(*arguments)) not in selector.choices
        self._lockstep.advance(slow=new or self._compile)  # torch.compile may start again at any call.

    def follows_length(self, spec: PagedSpec) -> bool:
        """Only if it does on every rank, since it decides how a batch is split."""
        return self._on_every_rank(spec, super().follows_length)

    def packs(self, spec: PackedSpec) -> bool:
        """Only if it does on every rank, since it decides how a step is padded."""
        return self._on_every_rank(spec, super().packs)

    @contextmanager
    def compiling_together(self) -> Iterator[Uncompiled | None]:
        """Not among ranks: their caches may differ, and all must run each step equally often."""
        yield None

    def _on_every_rank(self, spec: Any, holds: Callable[[Any], bool]) -> bool:
        if (type(spec), spec) not in self._answers:
            self._lockstep.advance(slow=True)
            self._answers[type(spec), spec] = all(self._lockstep.share("the attention kernel", holds(spec)))
        return self._answers[type(spec), spec]

    def sample(self, *arguments: Any, **options: Any) -> Tensor:
        """Rank 0's sampled ids, on the device. Another rank's rounding may have led it to a different id."""
        ids = super().sample(*arguments, **options).contiguous()
        return self._ranks.branches.gather(self._ranks.tensor.gather(ids)[0])[0]
