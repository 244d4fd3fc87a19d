"""Where each rank has got to, in memory that the ranks and their parent share."""

import mmap
from enum import IntEnum
from pathlib import Path

_WORDS = 8  # A cache line for each rank.


class State(IntEnum):
    SLOW = 0
    """Loading or compiling."""
    WORKING = 1
    WAITING = 2
    """For a peer."""
    IDLE = 3
    """For a command."""


TICKS, STATE, COMMANDS, MEETINGS, COLLECTIVES = range(5)
"""A row's words. From `COLLECTIVES` on there is one for each group."""


class Board:
    """A row of integers for each rank, which only that rank writes. A write costs no system call."""

    def __init__(self, folder: Path, ranks: int) -> None:
        with (folder / "board").open("a+b") as file:
            file.truncate(ranks * _WORDS * 8)
            words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self.rows = [words[rank * _WORDS : (rank + 1) * _WORDS] for rank in range(ranks)]
