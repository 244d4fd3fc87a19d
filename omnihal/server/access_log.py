"""A line for each request. Of all that a client chose, it holds only the request's id."""

import logging
import os
import sys
import threading
import time
from contextlib import suppress
from queue import Full, Queue

from starlette.types import Scope

log = logging.getLogger("omnihal.access")

MOST_WAITING_LINES = 10_000
_PROBES = ("/health", "/ready", "/metrics", "/playground/info")


def record(scope: Scope, id: str, status: int, seconds: float) -> None:
    """A path may hold a voice's name or any other text, so the line has the route's pattern instead."""
    if not log.isEnabledFor(logging.INFO):
        return
    route = scope.get("route")
    if route is None or route.path not in _PROBES:
        method = scope.get("method", "WEBSOCKET")
        called = f"{method} {route.path}" if route and status != 405 else "- -"
        log.info("%s %s %s %d %.3fs", id, (scope.get("client") or "-")[0], called, status, seconds)


def to_standard_output() -> None:
    if sys.stdout is not None:
        log.addHandler(_Printer(sys.stdout.fileno()))
        log.setLevel(logging.INFO)
        log.propagate = False


class _Printer(logging.Handler):
    """Writes on a thread of its own, so a pipe that nobody reads costs lines, and holds up no request."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: Queue[str] = Queue(MOST_WAITING_LINES)
        threading.Thread(target=self._write, name="omnihal access log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(Full):
            stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
            self._lines.put_nowait(f"{stamp} {record.getMessage()}\n")

    def _write(self) -> None:
        while line := self._lines.get():
            with suppress(OSError):
                os.write(self._descriptor, line.encode())
