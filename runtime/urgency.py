"""Chooses among the stages' offers: streams about to run dry, then first outputs, then the rest."""

import math
from collections.abc import Sequence

from omnihal.runtime.stage import Offer

DRY_MARGIN = 0.05
"""Seconds. A stream with less than this in hand is about to run dry."""
READING_TIME = 0.15
"""Seconds that an output with no duration of its own, such as a token, keeps its reader busy."""
PATIENCE = 4
"""Launches that may pass a first output by. On a device slower than real time, streams are always dry."""
TURNS = 4
"""Launches that others get between two lengthy ones."""


class Urgency:
    def __init__(self) -> None:
        self._dry_at: dict[int, float] = {}
        self._passed_by = self._turns = 0

    def delivered(self, id: int, now: float, seconds: float | None) -> None:
        """Notes that a streamed request's listener got an output, of the given duration if it has one."""
        playing_until = max(self._dry_at.get(id, now), now)
        self._dry_at[id] = now + READING_TIME if seconds is None else playing_until + seconds

    def forget(self, id: int) -> None:
        self._dry_at.pop(id, None)

    def choose(self, offers: Sequence[Offer], now: float) -> Offer:
        """Of equally urgent offers, the earliest in the list. Lengthy ones take turns with all others."""
        brief = [offer for offer in offers if not offer.lengthy]
        if len(brief) < len(offers) and not (brief and self._turns):
            self._turns = TURNS
            return next(offer for offer in offers if offer.lengthy)
        self._turns = max(self._turns - 1, 0)
        return self._most_urgent(brief, now)

    def _most_urgent(self, offers: Sequence[Offer], now: float) -> Offer:
        first = next((offer for offer in offers if offer.first), None)
        dry = next((offer for offer in offers if self._runs_dry(offer, now)), None)
        chosen = first if first and self._passed_by >= PATIENCE else dry or first or offers[0]
        self._passed_by = self._passed_by + 1 if first and not chosen.first else 0
        return chosen

    def _runs_dry(self, offer: Offer, now: float) -> bool:
        return any(self._dry_at.get(id, math.inf) < now + DRY_MARGIN for id in offer.ids)
