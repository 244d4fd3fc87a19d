"""Notices, in the parent, that the ranks have work and that none of them moves."""

import threading

from omnihal.runtime.board import COMMANDS, MEETINGS, STATE, Board, State
from omnihal.runtime.errors import EngineError

SLOW_SECONDS = 600
"""Added to the timeout while a rank loads or compiles."""
POLL_SECONDS = 0.25


class Watchdog:
    def __init__(self, board: Board, timeout: float) -> None:
        self.loading = True
        self._rows, self._timeout = board.rows, timeout
        self._commands = 0
        self._roused, self._closed = threading.Event(), threading.Event()

    def expect_command(self) -> None:
        self._commands += 1
        self._roused.set()

    def close(self) -> None:
        self._closed.set()
        self._roused.set()

    def await_stall(self) -> EngineError | None:
        """None once it is closed. It counts polls, so time that the machine spends suspended is left out."""
        before: list[list[int]] = []
        still = 0.0
        while True:
            self._roused.clear()
            if self._closed.wait(POLL_SECONDS):
                return None
            rows = [row.tolist() for row in self._rows]
            before, still = rows, still + POLL_SECONDS if rows == before else 0
            slow = self.loading or any(row[STATE] == State.SLOW for row in rows)
            if rows[0][STATE] == State.IDLE and rows[0][COMMANDS] == self._commands:
                self._roused.wait()
                before = []
            elif still >= self._timeout + slow * SLOW_SECONDS:
                return _stalled(rows, still)


def _stalled(rows: list[list[int]], seconds: float) -> EngineError:
    """It names those that wait for no peer or, if all seem to, those furthest behind."""
    working = [rank for rank, row in enumerate(rows) if row[STATE] in (State.SLOW, State.WORKING)]
    least = min(row[MEETINGS] for row in rows)
    ranks = working or [rank for rank, row in enumerate(rows) if row[MEETINGS] == least]
    return EngineError(
        f"{' and '.join(f'rank {rank}' for rank in ranks)} made no progress for {seconds:g} s, so all ranks "
        "are stopped; if the work is only slow, raise rank_timeout"
    )
