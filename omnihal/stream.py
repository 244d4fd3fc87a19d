"""A call in progress, and the two kinds of stream that a model's `stream_` calls return."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from functools import partial
from typing import Any, Generic, TypeVar

from omnihal.runtime.errors import Cancelled
from omnihal.runtime.worker.caller import Caller, LoopCaller, call_on, complete

T = TypeVar("T")
C = TypeVar("C", bound="Call[Any]")


class Call(ABC, Generic[T]):
    """A checked request, as a state machine that turns the worker's replies into chunks.

    It starts at the first read. Closing or dropping it, on any thread, cancels it and ends its reader's loop.
    """

    def __init__(self, caller: Caller) -> None:
        self._caller, self._ended = caller, False

    @abstractmethod
    async def _next(self) -> T:
        """Sets `_ended` when it gives the last chunk."""

    def __aiter__(self: C) -> C:
        return self

    async def __anext__(self) -> T:
        caller = self._caller
        if self._ended or caller.cancelled:
            raise StopAsyncIteration
        try:
            chunk = await self._next()
        except BaseException as error:
            self._ended = True
            if isinstance(error, Cancelled) and caller.cancelled:
                raise StopAsyncIteration from None
            raise
        finally:
            if self._ended:  # The engine is told before the reader, who may be slow.
                caller.release()
        if caller.cancelled:
            raise StopAsyncIteration
        return chunk

    def close(self) -> None:
        if not (self._ended or self._caller.cancelled):
            self._caller.cancel()

    __del__ = close

    def __enter__(self: C) -> C:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Stream(Generator[T, None, None]):
    """A generator that any thread may close, even while another waits for its next chunk."""

    def __init__(self, call: Call[T]) -> None:
        self._call, self._reading = call, threading.Lock()

    def send(self, value: None) -> T:
        with self._reading:
            try:
                return complete(self._call.__anext__())
            except StopAsyncIteration:
                raise StopIteration from None

    def throw(self, *error: Any) -> T:
        self.close()
        return super().throw(*error)  # type: ignore[safe-super]

    def close(self) -> None:
        self._call.close()


class AsyncStream(AsyncGenerator[T, None]):
    """Checks its arguments and starts at the first read. It ends with its reader, if that is cancelled."""

    def __init__(self, check: Callable[[Caller], Awaitable[Call[T]]]) -> None:
        self._check: Callable[[Caller], Awaitable[Call[T]]] | None = check
        self._caller: Caller | None = None
        self._call: Call[T] | None = None
        self._reader: asyncio.Task[Any] | None = None
        self._leave_reader: Callable[[], object] = lambda: None
        self._closed = self._reading = False

    async def asend(self, value: None) -> T:
        if self._reading:
            raise RuntimeError("another task is already waiting for this stream's next chunk")
        self._reading = True
        try:
            if check := self._check:
                self._check, self._caller = None, LoopCaller()
                self._call = await check(self._caller)
            if self._closed or self._call is None:
                raise StopAsyncIteration
            if (reader := asyncio.current_task()) is not self._reader:
                self._follow(reader)
            return await self._call.__anext__()
        except BaseException:
            await self.aclose()
            raise
        finally:
            self._reading = False

    async def athrow(self, *error: Any) -> T:
        await self.aclose()
        return await super().athrow(*error)  # type: ignore[safe-super]

    async def aclose(self) -> None:
        self.close()
        self._follow(None)

    def close(self) -> None:
        """From any thread."""
        self._closed, self._check = True, None
        if self._caller:
            self._caller.cancel()

    def _follow(self, reader: asyncio.Task[Any] | None) -> None:
        """A task may be cancelled between two reads, and its traceback then keeps the stream alive."""
        self._leave_reader()
        self._reader, self._leave_reader = reader, lambda: None
        if reader and self._caller:
            ended = partial(_cancel_with, self._caller)
            reader.add_done_callback(ended)
            self._leave_reader = partial(reader.remove_done_callback, ended)

    def __del__(self) -> None:
        self.close()
        if self._reader:
            call_on(self._reader.get_loop(), self._leave_reader)


def _cancel_with(caller: Caller, reader: asyncio.Task[Any]) -> None:
    if reader.cancelled():
        caller.cancel()
