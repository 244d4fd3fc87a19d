"""How a call waits for the worker.

A call is written once, as a coroutine that awaits only its `Caller`. A `LoopCaller` suspends it on an event
loop. A `ThreadCaller` blocks instead, so the coroutine never suspends, and `complete` runs it with no loop.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from omnihal.runtime.errors import Cancelled
from omnihal.runtime.worker.pools import Pool, offload

T = TypeVar("T")


class Caller(ABC):
    """One call's. It takes no lock, because the garbage collector may close a stream in any thread."""

    loop: asyncio.AbstractEventLoop | None = None

    def __init__(self) -> None:
        self.cancelled = self._released = False
        self._held: set[Callable[[], None]] = set()

    @abstractmethod
    def wait(self) -> Awaitable[None]:
        """Until the next `ring`, or sooner. Look for what is awaited, and `check`, just before."""

    @abstractmethod
    def wake(self) -> None:
        """As `ring`, but only on `loop`'s thread, if there is a loop."""

    def ring(self) -> None:
        ring_all([self])

    async def offload(self, pool: Pool | None, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function` on a thread of the pool if it would hold up an event loop, and otherwise here."""
        return await offload(pool if self.loop else None, function, *arguments)

    async def pause(self) -> None:
        """Lets an event loop run its other tasks, in work that may have nothing to wait for."""
        if self.loop:
            await asyncio.sleep(0)

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled("the request was cancelled")

    def cancel(self) -> None:
        self.cancelled = True
        self.release()
        self.ring()

    def hold(self, close: Callable[[], None]) -> None:
        """Calls `close` at the `release`, or at once if that has passed. It may run twice."""
        self._held.add(close)
        if self._released:
            self.release()

    def forget(self, close: Callable[[], None]) -> None:
        self._held.discard(close)

    def release(self) -> None:
        """Ends all that the call has started."""
        self._released = True
        for close in self._held.copy():
            self.forget(close)
            close()


class ThreadCaller(Caller):
    def __init__(self) -> None:
        super().__init__()
        self._rings: SimpleQueue[None] = SimpleQueue()

    async def wait(self) -> None:
        self._rings.get()

    def wake(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    ring = wake


class LoopCaller(Caller):
    loop: asyncio.AbstractEventLoop

    def __init__(self) -> None:
        super().__init__()
        self.loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def wait(self) -> Awaitable[None]:
        self._waiter = self.loop.create_future()
        return self._waiter

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def ring_all(callers: Iterable[Caller]) -> None:
    """From any thread. Each event loop is woken once."""
    by_loop: dict[asyncio.AbstractEventLoop, list[Caller]] = {}
    for caller in callers:
        if caller.loop is None:
            caller.wake()
        else:
            by_loop.setdefault(caller.loop, []).append(caller)
    for loop, waiting in by_loop.items():
        call_on(loop, _wake_all, waiting)


def call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *arguments: Any) -> None:
    """From any thread. It does nothing if the loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *arguments)


def _wake_all(callers: list[Caller]) -> None:
    for caller in callers:
        caller.wake()


def complete(call: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that awaits only a `ThreadCaller`."""
    try:
        call.send(None)
    except StopIteration as end:
        return end.value
    raise RuntimeError("a blocking call awaited something that needs an event loop")
