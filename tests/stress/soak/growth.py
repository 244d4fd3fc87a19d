"""The rule for flat memory. It holds for open files and threads too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

Usage = Mapping[str, float]
"""By gauge. One whose name ends in MiB is memory, and any other is a count."""

SHARE, MIB, COUNT = 0.03, 8, 8
JUDGED_FROM_MINUTES = 5
"""A shorter run is all warm-up."""


@dataclass(frozen=True)
class Change:
    gauge: str
    before: float
    after: float

    @property
    def grew(self) -> bool:
        allowed = max(SHARE * self.before, MIB) if "MiB" in self.gauge else COUNT
        return self.after - self.before > allowed


def changes(awake: Sequence[Usage], asleep: Sequence[Usage]) -> list[Change]:
    """A sleep frees what the stages hold, and would hide a leak there. So there are two comparisons.

    `awake` is from a stretch of traffic with no sleep, whose halves are compared. `asleep` has the usage at
    each sleep at level 2, and its last, after all the traffic, is compared with its middle one.
    """
    half, middle = len(awake) // 2, (len(asleep) - 1) // 2
    return [
        Change(f"{gauge}, {state}", median(x[gauge] for x in before), median(x[gauge] for x in after))
        for state, before, after in (
            ("awake", awake[:half], awake[half:]),
            ("asleep", asleep[middle : middle + 1], asleep[-1:]),
        )
        if before
        for gauge in before[0]
    ]
