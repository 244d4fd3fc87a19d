"""How many tokens an engine has read and written, and how long each request waited between two."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

_BOUNDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)


@dataclass(frozen=True)
class Histogram:
    bounds: tuple[float, ...]
    counts: tuple[int, ...]
    """Of the values up to each bound and above the one before. The last is of those above every bound."""
    total: float


class TokenCounts:
    def __init__(self) -> None:
        self.prompt = self.generated = self.drafted = self.accepted = 0
        self._gaps, self._seconds = [0] * (len(_BOUNDS) + 1), 0.0

    @property
    def inter_token_seconds(self) -> Histogram:
        return Histogram(_BOUNDS, tuple(self._gaps), self._seconds)

    def add_outputs(self, now: float, before: Iterable[float | None]) -> None:
        """`before` has, for each output of a step, the time of its request's previous one, or None.

        Most of them share that time, so the cost hardly grows with the batch.
        """
        for then, count in Counter(before).items():
            self.generated += count
            if then is not None:
                self._gaps[bisect_left(_BOUNDS, now - then)] += count
                self._seconds += count * (now - then)
