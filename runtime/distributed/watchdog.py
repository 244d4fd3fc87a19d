"""Notices, in the parent, that the ranks have work and that none of them moves."""

import threading
from itertools import permutations

from omnihal.runtime.distributed.layout import Grouping, partition
from omnihal.runtime.distributed.lockstep import out_of_step
from omnihal.runtime.distributed.rank_status import HASH_BITS, RankStatus, State
from omnihal.runtime.errors import EngineError
from omnihal.runtime.settings import Settings

SLOW_SECONDS = 600
"""Added to the timeout while a rank loads or compiles."""
POLL_SECONDS = 0.25


class Watchdog:
    def __init__(self, settings: Settings) -> None:
        self.loading = True
        self.statuses = [RankStatus()] * settings.ranks
        """Each rank's latest."""
        self._timeout, self._commands = settings.rank_timeout, 0
        self._groups = [(each, group) for each in Grouping for group in partition(settings, each)]
        self._roused, self._closed = threading.Event(), threading.Event()

    def expect_command(self) -> None:
        self._commands += 1
        self._roused.set()

    def close(self) -> None:
        self._closed.set()
        self._roused.set()

    def await_stall(self) -> EngineError | None:
        """None once it is closed. It counts polls, so time that the machine spends suspended is left out."""
        before, still = None, 0.0
        while True:
            self._roused.clear()
            if self._closed.wait(POLL_SECONDS):
                return None
            ranks, loading = now = self.statuses.copy(), self.loading  # A load's end comes before its pulse.
            before, still = now, still + POLL_SECONDS if now == before else 0
            slow = loading or any(rank.state == State.SLOW for rank in ranks)
            if ranks[0].state == State.IDLE and ranks[0].commands == self._commands:
                self._roused.wait()
                before = None
            elif still and (skipped := self._skipped_collective(ranks)):
                return skipped
            elif still >= self._timeout + slow * SLOW_SECONDS:
                return _stalled(ranks, still)

    def _skipped_collective(self, ranks: list[RankStatus]) -> EngineError | None:
        """A rank has gone on to a meeting, past a collective that another has entered before it."""
        for grouping, group in self._groups:
            for rank, mate in permutations(group, 2):
                own, theirs = (ranks[each].tallies[grouping] >> HASH_BITS for each in (rank, mate))
                if own < theirs and ranks[rank].meetings > ranks[mate].meetings:
                    return out_of_step(rank, f"it skipped a collective of rank {mate}", ranks[rank].error)
        return None


def _stalled(ranks: list[RankStatus], seconds: float) -> EngineError:
    """Names the ranks that are not waiting for a peer or, if all are, those furthest behind."""
    working = [rank for rank, each in enumerate(ranks) if each.state in (State.SLOW, State.WORKING)]
    least = min(each.meetings for each in ranks)
    named = working or [rank for rank, each in enumerate(ranks) if each.meetings == least]
    return EngineError(
        f"{' and '.join(f'rank {rank}' for rank in named)} made no progress for {seconds:g} s, so all ranks "
        "are stopped; if the work is only slow, raise rank_timeout"
    )
