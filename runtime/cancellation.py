"""Stops a stream from another thread than the one that reads it."""

from collections.abc import Callable

from omnihal.runtime.errors import Cancelled


class Cancellation:
    """Takes no lock, because the garbage collector may close a stream at any point in any thread."""

    def __init__(self) -> None:
        self.cancelled = False
        self._watchers: set[Callable[[], None]] = set()

    def cancel(self) -> None:
        self.cancelled = True
        for watcher in self._watchers.copy():
            watcher()

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled("the request was cancelled")

    def watch(self, watcher: Callable[[], None]) -> None:
        """Calls it at the cancellation, or now if that has been. It may be called more than once."""
        self._watchers.add(watcher)
        if self.cancelled:
            watcher()

    def unwatch(self, watcher: Callable[[], None]) -> None:
        self._watchers.discard(watcher)
