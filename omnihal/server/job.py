"""An admitted request, as a task on the event loop. `Service.run` makes a `Job`."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from time import monotonic
from typing import Any, TypeVar

from starlette.types import Receive

from omnihal.runtime.worker.caller import call_on
from omnihal.server.budget import Budget, Share
from omnihal.server.errors import HUNG_UP, ApiError, as_api_error
from omnihal.server.metrics import Metrics

T = TypeVar("T")

STALLED = 408
_SENDS_IN_A_ROW = 4

Work = Callable[["Job"], Coroutine[Any, Any, T]]
"""It runs on the event loop, so it hands what is slow to `offload`."""


class Job:
    """Watches a work's client, and keeps its metrics."""

    def __init__(self, metrics: Metrics, budget: Budget, stall_seconds: float) -> None:
        self.share = Share(budget)
        """For the media that it fetches. It is released with the job."""
        self.awaits_input = False
        self._metrics, self._stall_seconds = metrics, stall_seconds
        self._start = self._sent_at = monotonic()
        self._task: asyncio.Task[Any] | None = None
        self._error: ApiError | None = None
        self._sending = self._sends = 0
        self._has_output = False
        self._runs_dry: float | None = None

    @property
    def awaits_client(self) -> bool:
        """The client must send or read something before the job can end."""
        return self.awaits_input or self._sending > 0

    async def run(
        self,
        work: Work[T],
        receive: Receive | None = None,
        explain: Callable[[BaseException], ApiError] = as_api_error,
    ) -> T:
        """Raises only `ApiError`. Given `receive`, whose body has been read, a hang-up cancels the work."""
        task = self._task = asyncio.create_task(work(self))
        listener = asyncio.create_task(self._listen(receive)) if receive else None
        self._look_for_stall()
        try:
            await asyncio.wait([task])
            if not self._error:
                return task.result()
        except asyncio.CancelledError:
            self._error = self._error or _hung_up()
            task.cancel()
            raise
        except Exception as error:
            self._error = explain(error)
        finally:
            self._stall_timer.cancel()
            if listener:
                listener.cancel()
            task.add_done_callback(_ignore_result)
            self._task = None
            self.share.release()
            self._count()
        try:
            raise self._error
        finally:
            self._error = None  # Its traceback leads back here, and to all that the request holds.
            del task

    def fail(self, error: ApiError) -> None:
        """Cancels the work, from any thread. `run` raises `error`."""
        if (task := self._task) and not (self._error or task.done()):
            self._error = error
            call_on(task.get_loop(), task.cancel)

    async def send(self, sending: Awaitable[None]) -> None:
        """Awaits a write to the client. One that takes `stall_seconds` ends the job, and is no underrun."""
        start = monotonic()
        if not self._sending:
            self._sent_at = start
        self._sending += 1
        try:
            await sending
        finally:
            self._sending -= 1
        self._sent_at = monotonic()
        if self._runs_dry is not None:
            self._runs_dry += self._sent_at - start
        self._sends += 1
        if not self._sends % _SENDS_IN_A_ROW:
            await asyncio.sleep(0)  # A write seldom suspends, so a backlog would shut out even a hang-up.

    def output(self, seconds: float | None = None) -> None:
        """Call it for each chunk from the model. It counts first-output latency, and underruns.

        `seconds` is the chunk's audio. Give it only where a listener plays along and the text is all there.
        """
        if not self._has_output:
            self._has_output = True
            self._metrics.first_output.observe(monotonic() - self._start)
        if seconds:
            now = monotonic()
            if self._runs_dry is not None and now > self._runs_dry:
                self._metrics.underruns.inc()
            self._runs_dry = max(now, self._runs_dry or now) + seconds

    async def _listen(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.fail(_hung_up())

    def _look_for_stall(self) -> None:
        left = self._stall_seconds - (monotonic() - self._sent_at if self._sending else 0)
        if left > 0:
            self._stall_timer = asyncio.get_running_loop().call_later(left, self._look_for_stall)
        else:
            message = f"the client read nothing for {self._stall_seconds:g} s"
            self.fail(ApiError(STALLED, message, code="stalled"))

    def _count(self) -> None:
        if self._error is None:
            outcome = "completed"
            self._metrics.duration.observe(monotonic() - self._start)
        elif self._error.status_code in (HUNG_UP, STALLED):
            outcome = "cancelled"
        else:
            outcome = "invalid" if self._error.status_code < 500 else "failed"
        self._metrics.ended.labels(outcome).inc()


async def together(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results, in order. One's error cancels the rest."""
    first, *others = calls
    if not others:
        return [await first]
    tasks = [asyncio.create_task(call) for call in (first, *others)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _hung_up() -> ApiError:
    return ApiError(HUNG_UP, "the request was cancelled", code="cancelled")


def _ignore_result(task: asyncio.Task[Any]) -> None:
    """Otherwise asyncio logs the error of a work that failed as it was being cancelled."""
    if not task.cancelled():
        task.exception()
