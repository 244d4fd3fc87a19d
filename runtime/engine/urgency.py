"""Chooses among the candidate batches: streams about to run dry, then first outputs, then the rest."""

import math
from collections.abc import Sequence

from omnihal.runtime.stages.stage import Batch, Need

DRY_MARGIN = 0.05
"""Seconds. A stream whose listener has less than this in hand is about to run dry."""
READING_TIME = 0.15
"""Seconds that an output with no duration of its own, such as a token, keeps its reader busy."""
PATIENCE = 4
"""Launches that may pass a first output by. On a device slower than real time, streams are always dry."""
TURNS = 4
"""Launches that others get between two lengthy ones."""


class Urgency:
    def __init__(self) -> None:
        self._dry_at: dict[int, float] = {}
        self._passed_by: dict[type, int] = {}
        """By kind of batch, so that one stage's first outputs cannot starve another's."""
        self._turns = 0

    def delivered(self, id: int, now: float, seconds: float | None) -> None:
        """Notes that a streamed request's listener got an output, of the given duration if it has one."""
        if seconds is None:
            self._dry_at[id] = now + READING_TIME
        else:
            self._dry_at[id] = max(self._dry_at.get(id, now), now) + seconds

    def in_hand(self, id: int, now: float) -> float:
        """The seconds until a request's listener runs dry. None is in hand before the first output."""
        return self._dry_at.get(id, now) - now

    def forget(self, id: int) -> None:
        self._dry_at.pop(id, None)

    def choose(self, candidates: Sequence[Batch], now: float) -> Batch:
        """Of equally urgent candidates, the earliest in the list. Lengthy ones take turns with all others."""
        brief = [batch for batch in candidates if batch.need is not Need.LENGTHY]
        if len(brief) < len(candidates) and not (brief and self._turns):
            self._turns = TURNS
            return next(batch for batch in candidates if batch.need is Need.LENGTHY)
        self._turns = max(self._turns - 1, 0)
        firsts = [batch for batch in brief if batch.need is Need.FIRST]
        overdue = next((batch for batch in firsts if self._passed_by.get(type(batch), 0) >= PATIENCE), None)
        chosen = overdue or self._most_urgent(brief, now)
        passed = set(map(type, firsts)) - {type(chosen) if chosen.need is Need.FIRST else None}
        self._passed_by = {kind: self._passed_by.get(kind, 0) + 1 for kind in passed}
        return chosen

    def _most_urgent(self, candidates: Sequence[Batch], now: float) -> Batch:
        def rank(batch: Batch) -> int:
            runs_dry = any(self._dry_at.get(id, math.inf) < now + DRY_MARGIN for id in batch.ids)
            return (Need.NOW if runs_dry else batch.need).value

        return min(candidates, key=rank) if candidates[1:] else candidates[0]
