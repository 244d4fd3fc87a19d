"""Whether a step should check drafts, and how many. It reads no clock, so all ranks decide alike."""

import operator
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import hypot

from omnihal.runtime.execution.graph_registry import bucket_sizes
from omnihal.runtime.limits import Limits

_ROWS = (2, 4, 6, 8, 12, 16, 24)
_WAIT = 0.1
"""Plain steps that a check loses, because the host needs its result before it can launch the next step."""
_ROUTED_TOKENS = 3
"""As `Limits.balanced_tokens`, for a mixture of experts. Each further token reads further experts."""


class Payoff:
    """A check has as many rows for every sequence: one for its last output, and the others for drafts."""

    def __init__(self, limits: Limits, routed: bool) -> None:
        self._most_tokens = limits.checked_tokens
        self._balanced = _ROUTED_TOKENS if routed else limits.balanced_tokens
        self.batches = bucket_sizes(1, min(limits.max_batch, limits.checked_tokens // 4))
        """A larger batch keeps the device busy without drafts."""
        self._rows = [*(rows for rows in _ROWS if rows <= limits.draft_tokens), limits.draft_tokens + 1]

    def shape(self, sequences: int, drafts: int) -> tuple[int, int]:
        """The sequences and rows that a check is padded to."""
        size = self.batches[bisect_left(self.batches, sequences)]
        return size, self._rows[bisect_left(self._rows, drafts + 1)]

    def shapes(self) -> Iterator[tuple[int, int]]:
        """The largest first."""
        every = ((size, rows) for size in self.batches for rows in self._rows)
        fitting = (shape for shape in every if operator.mul(*shape) <= self._most_tokens)
        return iter(sorted(fitting, key=lambda shape: -operator.mul(*shape)))

    def best_count(self, chances: Sequence[Sequence[float]], cost: float) -> int:
        """The most drafts for one sequence, from each one's `Drafter.chances` and the cost of a guess."""
        survivals = [list(accumulate(each, operator.mul)) for each in chances]
        outputs = float(len(chances))
        best, best_rate = 0, outputs
        for count in range(1, max(map(len, chances)) + 1):
            size, rows = self.shape(len(chances), count)
            if size * rows > self._most_tokens:
                break
            outputs += sum(each[count - 1] for each in survivals if len(each) >= count)
            # A step takes about the longer of the times to read the weights and to do its arithmetic.
            steps = hypot(self._balanced, size * rows) / hypot(self._balanced, size) + _WAIT + count * cost
            if outputs / steps > best_rate:
                best, best_rate = count, outputs / steps
        return best
