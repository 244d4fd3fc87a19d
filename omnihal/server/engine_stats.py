"""The engine's figures, for a scrape that must not wait for a busy engine."""

import asyncio
from contextlib import suppress

from omnihal.runtime.errors import EngineError
from omnihal.runtime.messages import Stats
from omnihal.server.supervisor import Supervisor

STATS_SECONDS = 2


class EngineStats:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._stats: list[Stats] = []
        self._inspection: asyncio.Future[None] | None = None

    async def read(self) -> list[Stats]:
        """Each model's current figures, or the last ones if the worker takes over `STATS_SECONDS`."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._refresh(), STATS_SECONDS)
        return self._stats

    async def _refresh(self) -> None:
        if self._inspection:  # It was asked for before this call, so it may be out of date.
            await asyncio.shield(self._inspection)
        if self._inspection is None or self._inspection.done():
            self._inspection = asyncio.get_running_loop().run_in_executor(None, self._inspect)
        await asyncio.shield(self._inspection)

    def _inspect(self) -> None:
        try:
            self._stats = [model.stats() for model in self._supervisor.models]
        except EngineError:
            self._stats = []
