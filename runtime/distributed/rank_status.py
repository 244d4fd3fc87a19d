"""How far each rank has come. Its pulses take a copy to the watchdog."""

from dataclasses import dataclass
from enum import IntEnum

from omnihal.runtime.distributed.layout import Grouping

HASH_BITS = 20
"""A tally is the number of collectives, followed by this many bits of a hash of their sizes."""


class State(IntEnum):
    SLOW = 0
    """Loading or compiling."""
    WORKING = 1
    WAITING = 2
    """For a peer."""
    IDLE = 3
    """For a command."""


@dataclass
class RankStatus:
    state: int = State.SLOW
    ticks: int = 0
    commands: int = 0
    meetings: int = 0
    """Those that it has entered."""
    tallies: tuple[int, ...] = (0,) * len(Grouping)
    """Of the collectives that it has entered, in each of its groups."""
    error: str | None = None
    """What it has brought to its latest meeting."""

    def snapshot(self) -> "RankStatus":
        """Any thread may take one: the fields are read in one operation."""
        return RankStatus(**vars(self).copy())
