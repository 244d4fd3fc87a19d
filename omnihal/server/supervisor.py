"""Keeps a warm worker running: loads it, notices its end, and starts another. Puts it to sleep too."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Literal

from omnihal.plan import Plan
from omnihal.platforms.errors import Error
from omnihal.runtime.client import Client
from omnihal.runtime.errors import as_error

log = logging.getLogger("omnihal")

Phase = Literal["loading", "ready", "asleep", "restarting", "failed"]

MAX_RESTARTS, RESTART_WINDOW_SECONDS = 3, 600
_PAUSE_SECONDS = 1  # For the device to take back the last worker's memory.
_POLL_SECONDS = 0.1


class Supervisor:
    def __init__(self, plan: Plan, on_warm: Callable[[Client], None], on_restart: Callable[[], None]) -> None:
        self.client: Client | None = None
        """The latest worker that became warm."""
        self.failure: Error | None = None
        """Set when the first load fails, or when the restarts are used up. Nothing follows it."""
        self.settled = threading.Event()
        """Set once the first load has ended, either way."""
        self.asleep = False
        """A worker that ends meanwhile is replaced only by `wake`, since its memory was given away."""
        self._plan, self._on_warm, self._on_restart = plan, on_warm, on_restart
        self._closing = threading.Event()
        self._changing = threading.Lock()
        self._latest: Client | None = None
        self._thread = threading.Thread(target=self._run, name="omnihal supervisor", daemon=True)

    @property
    def phase(self) -> Phase:
        if self.failure:
            return "failed"
        if self.client is None:
            return "loading"
        if self.asleep:
            return "asleep"
        return "restarting" if self.client.stopped else "ready"

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def sleep(self, level: int) -> None:
        """Blocks. A worker that ends before it is asleep is started again, as ever."""
        with self._changing:
            assert self.client is not None
            if not (self.asleep and self.client.stopped):
                self.client.sleep(level)
                self.asleep = True

    def wake(self) -> None:
        """Blocks until the model is warm. If it raises, the model is still asleep."""
        with self._changing:
            assert self.client is not None
            if self.client.stopped:
                log.error("%s while the model slept; starting it again", self.client.stopped)
                self._on_restart()
                self._start_worker()
            else:
                self.client.wake()
            self.asleep = False

    def close(self) -> None:
        """A worker that is still loading ends when it has loaded, or with this process."""
        self._closing.set()
        if self._latest:
            self._latest.close()

    def _run(self) -> None:
        restarts: deque[float] = deque(maxlen=MAX_RESTARTS)
        while True:
            try:
                error = self._serve()
            except Exception as raised:
                error = as_error(raised)
            used_up = len(restarts) == MAX_RESTARTS and monotonic() - restarts[0] < RESTART_WINDOW_SECONDS
            if error is None or self.client is None or used_up or self._closing.wait(_PAUSE_SECONDS):
                break
            log.error("%s; starting it again", error)
            restarts.append(monotonic())
            self._on_restart()
        if not self._closing.is_set():
            self.failure = error
        self.settled.set()

    def _serve(self) -> Error | None:
        """Starts a worker, and returns why one ended while awake, unless it was closed."""
        self._start_worker()
        while not self._closing.wait(_POLL_SECONDS):
            with self._changing:
                if self.client and self.client.stopped:
                    self.client.close()
                    if not self.asleep:
                        return self.client.stopped
        return None

    def _start_worker(self) -> None:
        self._plan = self._plan.download()
        client = self._latest = self._plan.start()
        try:
            if not self._closing.is_set():
                client.inspect(warm_up=True)
                self._on_warm(client)
                self.client = client
                self.settled.set()
        finally:
            if self.client is not client:
                client.close()
