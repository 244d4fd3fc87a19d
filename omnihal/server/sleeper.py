"""Takes calls to sleep and wake in turn, and lets the admitted requests finish before a sleep."""

import asyncio
from collections.abc import Callable
from typing import Literal

from omnihal.server.errors import FINAL, ApiError
from omnihal.server.supervisor import Supervisor

Change = Literal["falling_asleep", "waking"]

_POLL_SECONDS = 0.02


class Sleeper:
    """It lives on the event loop, as admission does, so no request slips in behind a sleep."""

    def __init__(
        self, supervisor: Supervisor, admitted: Callable[[], int], check: Callable[[], None]
    ) -> None:
        """`check` raises unless the model is ready or asleep."""
        self.change: Change | None = None
        self._supervisor, self._admitted, self._check = supervisor, admitted, check
        self._turn = asyncio.Lock()
        self._wakes_waiting = 0

    async def sleep(self, level: int) -> None:
        async with self._turn:
            self._check()
            self.change = None if self._supervisor.asleep else "falling_asleep"
            try:
                # The engine cannot tell that a request is over: a long text comes to it part by part.
                while self._admitted():
                    if self._wakes_waiting:
                        message = "a wake came while requests were still finishing, so the model stays awake"
                        raise ApiError(409, message, code="woken", headers=FINAL)
                    await asyncio.sleep(_POLL_SECONDS)
                await asyncio.to_thread(self._supervisor.sleep, level)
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
