"""The ops of one rank among several. Each rank chooses its own kernels, and none may change what runs."""

from typing import Any

from torch import Tensor

from omnihal.platforms.ops.attention import PagedSpec
from omnihal.platforms.ops.op import Op
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.lockstep import Lockstep
from omnihal.runtime.ranks import Ranks


class RankOps(OpTable):
    def __init__(self, selector: Selector, lockstep: Lockstep, ranks: Ranks, compile: bool) -> None:
        super().__init__(selector)
        self._lockstep, self._ranks, self._compile = lockstep, ranks, compile
        self._follows_length: dict[PagedSpec, bool] = {}

    def run(self, op: Op, *arguments: Any) -> Tensor:
        selector = self.selector
        new = bool(selector.candidates(op)) and (op, op.spec(*arguments)) not in selector.choices
        self._lockstep.advance(slow=new or self._compile)  # torch.compile may start again at any call.
        return super().run(op, *arguments)

    def follows_length(self, spec: PagedSpec) -> bool:
        """Only if it does on every rank, since it decides how a batch is split."""
        if spec not in self._follows_length:
            self._lockstep.advance(slow=True)
            answers = self._lockstep.share("the attention kernel", super().follows_length(spec))
            self._follows_length[spec] = all(answers)
        return self._follows_length[spec]

    def sample(self, *arguments: Any, **options: Any) -> Tensor:
        """Rank 0's draw, on the device. Another rank's rounding may have led it to a different id."""
        ids = super().sample(*arguments, **options).contiguous()
        return self._ranks.branches.gather(self._ranks.tensor.gather(ids)[0])[0]
