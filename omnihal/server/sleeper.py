"""Takes calls to sleep and wake in turn, and lets the admitted requests finish before a sleep."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from time import monotonic
from typing import Literal

from omnihal.server.errors import FINAL, ApiError
from omnihal.server.heap import give_back_peak
from omnihal.server.job import Job
from omnihal.server.supervisor import Supervisor

Change = Literal["falling_asleep", "waking"]

_POLL_SECONDS = 0.02


class Sleeper:
    """It lives on the event loop, as admission does, so no request slips in behind a sleep."""

    def __init__(
        self,
        supervisor: Supervisor,
        jobs: Callable[[], set[Job]],
        check: Callable[[], None],
        patience: float,
    ) -> None:
        """`check` raises unless the model is ready or asleep. `patience` is `ServerOptions.sleep_seconds`."""
        self.change: Change | None = None
        self._supervisor, self._jobs, self._check, self._patience = supervisor, jobs, check, patience
        self._turn = asyncio.Lock()
        self._wakes_waiting = 0

    async def sleep(self, level: int) -> None:
        async with self._turn:
            self._check()
            self.change = None if self._supervisor.asleep else "falling_asleep"
            try:
                await self._drain()
                await asyncio.to_thread(self._supervisor.sleep, level)
                await asyncio.to_thread(give_back_peak)
            finally:
                self.change = None

    async def wake(self) -> bool:
        """False if the model was awake."""
        self._wakes_waiting += 1
        try:
            await self._turn.acquire()
        finally:
            self._wakes_waiting -= 1
        try:
            self._check()
            if was_asleep := self._supervisor.asleep:
                self.change = "waking"
                await asyncio.to_thread(self._supervisor.wake)
            return was_asleep
        finally:
            self.change = None
            self._turn.release()

    async def _drain(self) -> None:
        """The engine cannot tell that a request is over, since a long text comes to it part by part."""
        waited: defaultdict[Job, float] = defaultdict(float)
        while jobs := self._jobs():
            if self._wakes_waiting:
                message = "a wake came while requests were still finishing, so the model stays awake"
                raise ApiError(409, message, code="woken", headers=FINAL)
            start = monotonic()
            await asyncio.sleep(_POLL_SECONDS)
            for job in jobs:
                waited[job] += (monotonic() - start) * job.awaits_client
                if waited[job] > self._patience:
                    message = f"the model is going to sleep, and waited {self._patience:g} s for this client"
                    job.fail(ApiError(503, message, code="falling_asleep", headers=FINAL))
