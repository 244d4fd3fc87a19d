"""Blocking work on threads of its own, read from async code. `Service.start` makes a `Job`."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import suppress
from time import monotonic
from typing import Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from omnihal.runtime.cancellation import Cancellation
from omnihal.server.budget import Budget, Share
from omnihal.server.errors import HUNG_UP, ApiError, as_api_error
from omnihal.server.metrics import Metrics

T = TypeVar("T")

BUFFERED_ITEMS = 16


class Run:
    """What a work function is given."""

    def __init__(self, metrics: Metrics, budget: Budget) -> None:
        self.cancellation = Cancellation()
        """Pass it to the `stream` of a `Speaker`, a `Writer` or a `Painter`."""
        self.share = Share(budget)
        """For the media that it fetches. The job releases it."""
        self._metrics, self._start = metrics, monotonic()
        self._has_output = False
        self._runs_dry: float | None = None

    def output(self, seconds: float | None = None) -> None:
        """Call it for each chunk from the model. It counts first-output latency, and underruns.

        `seconds` is the chunk's audio. Give it only where a listener plays along and the text is all there.
        """
        now = monotonic()
        if not self._has_output:
            self._has_output = True
            self._metrics.first_output.observe(now - self._start)
        if seconds:
            if self._runs_dry is not None and now > self._runs_dry:
                self._metrics.underruns.inc()
            self._runs_dry = max(now, self._runs_dry or now) + seconds

    def excuse(self, seconds: float) -> None:
        """Time spent waiting for the client is no underrun."""
        if self._runs_dry is not None:
            self._runs_dry += seconds


Work = Callable[[Run], Iterator[T]]
"""Called and iterated off the event loop, so it may block, decode and encode. A generator function fits."""


class Job(Generic[T]):
    """An async iterator of what the works yield, which raises `ApiError` where one of them raises.

    Whoever starts a job closes it: use `with job:`, `collect`, or `responses.JobResponse`. Its threads run at
    most `BUFFERED_ITEMS` ahead of the reader, and give up on one that takes nothing for `stall_seconds`.
    """

    def __init__(
        self,
        works: Sequence[Work[T]],
        metrics: Metrics,
        budget: Budget,
        stall_seconds: float,
        explain: Callable[[BaseException], ApiError] = as_api_error,
    ) -> None:
        self.places = len(works)
        self.stalled = asyncio.Event()
        """Set when the reader was given up on. It may be stuck in a send, and should drop the connection."""
        self._works, self._runs = works, [Run(metrics, budget) for _ in works]
        self._metrics, self._stall_seconds, self._explain = metrics, stall_seconds, explain
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._items: deque[T] = deque()
        self._room = threading.Condition()
        self._error: ApiError | None = None
        self._done = False

    def begin(self, release: Callable[[Job[T]], None]) -> None:
        threading.Thread(target=self._lead, args=(release,), name="omnihal request", daemon=True).start()

    def __enter__(self) -> Job[T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels what still runs, from any thread. A work that blocks on anything but the model's stream,
        such as a queue of live text, must be woken by its owner."""
        self.fail(ApiError(HUNG_UP, "the request was cancelled", code="cancelled"))

    def fail(self, error: ApiError) -> None:
        """As `close`. The reader gets `error` after the items that are already there."""
        with self._room:
            if self._done or self._error:
                return
            self._error = error
            self._room.notify_all()
        for run in self._runs:
            run.cancellation.cancel()
        self._signal(self._changed)

    def __aiter__(self) -> Job[T]:
        return self

    async def __anext__(self) -> T:
        if self._items:  # A send does not suspend, so a lost connection would go unnoticed.
            await asyncio.sleep(0)
        await self._wait()
        with self._room:
            if not self._items:
                raise StopAsyncIteration
            self._room.notify()
            return self._items.popleft()

    async def started(self, request: Request) -> None:
        """Waits until the first item is there, so that an error before it is still a status.

        Closes the job if it raises, as it does when the client hangs up. The body must have been read.
        """
        try:
            await unless_hung_up(request.receive, self._wait())
        except BaseException:
            self.close()
            raise

    async def quiet_for(self, seconds: float) -> bool:
        """Waits for the next item or the end, and gives True if neither came in time."""
        try:
            await asyncio.wait_for(self._wait(), seconds)
        except asyncio.TimeoutError:
            return True
        return False

    async def collect(self, request: Request) -> list[T]:
        """Every item. Closes the job, at once if the client hangs up. The body must have been read."""

        async def read() -> list[T]:
            return [item async for item in self]

        with self:
            return await unless_hung_up(request.receive, read())

    async def _wait(self) -> None:
        while not (self._done or self._error or self._items):
            await self._changed.wait()
            self._changed.clear()
        if self._error and not self._items:
            raise self._error

    def _lead(self, release: Callable[[Job[T]], None]) -> None:
        start, threads = monotonic(), []
        try:
            # Every work is called before any is iterated, so all can refuse before the first item.
            pairs = []
            for run, work in zip(self._runs, self._works, strict=True):
                run.cancellation.check()
                pairs.append((run, work(run)))
            for pair in pairs[1:]:
                thread = threading.Thread(target=self._pump, args=pair, name="omnihal request", daemon=True)
                thread.start()
                threads.append(thread)
            self._pump(*pairs[0])
        except BaseException as error:
            self._fail_with(error)
        for thread in threads:
            thread.join()
        self._works = ()  # They may hold an upload.
        for run in self._runs:
            run.share.release()
        self._count(monotonic() - start)
        release(self)
        with self._room:
            self._done = True
        self._signal(self._changed)

    def _pump(self, run: Run, items: Iterator[T]) -> None:
        try:
            try:
                for item in items:
                    if not self._put(run, item):
                        break
            finally:
                if isinstance(items, Generator):
                    items.close()
        except BaseException as error:
            self._fail_with(error)

    def _put(self, run: Run, item: T) -> bool:
        start = monotonic()
        with self._room:
            room = self._room.wait_for(
                lambda: self._error or len(self._items) < BUFFERED_ITEMS, self._stall_seconds
            )
            if room and not self._error:
                self._items.append(item)
        if not room:
            self.fail(ApiError(408, f"the client read nothing for {self._stall_seconds:g} s", code="stalled"))
            self._signal(self.stalled)
        run.excuse(monotonic() - start)
        self._signal(self._changed)
        return not self._error

    def _fail_with(self, error: BaseException) -> None:
        if not self._error:  # Otherwise it is the cancellation, come back.
            self.fail(self._explain(error))

    def _count(self, seconds: float) -> None:
        if self._error is None:
            outcome = "completed"
            self._metrics.duration.observe(seconds)
        elif self._error.status_code in (HUNG_UP, 408):
            outcome = "cancelled"
        else:
            outcome = "invalid" if self._error.status_code < 500 else "failed"
        self._metrics.ended.labels(outcome).inc()

    def _signal(self, event: asyncio.Event) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(event.set)


async def unless_hung_up(receive: Receive, awaited: Awaitable[T], *alarms: asyncio.Event) -> T:
    """Abandons `awaited` and raises `ClientDisconnect` when the HTTP client leaves or an alarm is set."""

    async def listen() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task = asyncio.ensure_future(awaited)
    watchers = [asyncio.ensure_future(each) for each in (listen(), *(alarm.wait() for alarm in alarms))]
    try:
        await asyncio.wait([task, *watchers], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        raise ClientDisconnect
    finally:
        for each in (task, *watchers):
            each.cancel()
