"""Keeps a warm worker running: loads it, notices its end, and starts another. Puts it to sleep too."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from time import monotonic
from typing import Literal

from omnihal.plan import Plan
from omnihal.platforms.errors import Error
from omnihal.runtime.errors import as_error
from omnihal.runtime.worker.client import Client
from omnihal.server.served_model import ServedModel
from omnihal.speech.voices import Voices

log = logging.getLogger("omnihal")

Phase = Literal["loading", "ready", "asleep", "restarting", "failed"]

MAX_RESTARTS, RESTART_WINDOW_SECONDS = 3, 600
_PAUSE_SECONDS = 1  # For the device to take back the last worker's memory.
_POLL_SECONDS = 0.1


class Supervisor:
    def __init__(self, plans: Sequence[Plan], voices: Voices, on_restart: Callable[[], None]) -> None:
        self.models: Sequence[ServedModel] = ()
        """Those of the latest worker that became warm."""
        self.failure: Error | None = None
        """Set when the first load fails, or when the restarts are used up. Nothing follows it."""
        self.settled = threading.Event()
        """Set once the first load has ended, either way."""
        self.asleep = False
        """A worker that ends meanwhile is replaced only by `wake`, since its memory was given away."""
        self._plans, self._voices, self._on_restart = plans, voices, on_restart
        self._level = 1
        self._closing = threading.Event()
        self._changing = threading.Lock()
        self._latest: Client | None = None
        self._thread = threading.Thread(target=self._run, name="omnihal supervisor", daemon=True)

    @property
    def phase(self) -> Phase:
        if self.failure:
            return "failed"
        if not self.models:
            return "loading"
        if self.asleep:
            return "asleep"
        return "restarting" if self._stopped else "ready"

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def sleep(self, level: int) -> None:
        """Blocks. A worker that ends before it is asleep is restarted like any other."""
        with self._changing, ExitStack() as undo:
            if not (self.asleep and self._stopped):
                for model in self.models:
                    model.sleep(level)
                    if not self.asleep:
                        undo.callback(model.wake)
                self.asleep, self._level = True, level
            undo.pop_all()

    def wake(self) -> None:
        """Blocks until the models are warm. If it raises, they are all still asleep."""
        with self._changing, ExitStack() as undo:
            if self._stopped:
                log.error("%s while the model slept; starting it again", self._stopped)
                self._on_restart()
                self._start_worker()
            else:
                for model in self.models:
                    model.wake()
                    undo.callback(model.sleep, self._level)
            self.asleep = False
            undo.pop_all()

    @property
    def _stopped(self) -> Error | None:
        return self.models[0].stopped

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
            if error is None or not self.models or used_up or self._closing.wait(_PAUSE_SECONDS):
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
                if self.models and self._stopped:
                    self.models[0].close()
                    if not self.asleep:
                        return self._stopped
        return None

    def _start_worker(self) -> None:
        plans = self._plans = [plan.download() for plan in self._plans]
        clients = Plan.start_together(plans)
        self._latest = clients[0]
        with ExitStack() as unless_warm:
            unless_warm.callback(self._latest.close)
            models = [
                ServedModel(plan, self._voices, client) for plan, client in zip(plans, clients, strict=True)
            ]
            if not self._closing.is_set():
                for model in models:
                    model.warm_up()
                self.models = models
                self.settled.set()
                unless_warm.pop_all()
