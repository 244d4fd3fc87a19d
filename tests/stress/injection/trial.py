"""Performs a run as a user would, and notes everything that the user would see or lose."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import psutil

import omnihal
from omnihal.platforms.sim import graph
from omnihal.platforms.sim.capture import captures
from omnihal.platforms.sim.state import state
from omnihal.runtime.worker.client import Client
from tests.stress.injection.forks import fork_ranks
from tests.stress.injection.runs import Call, Run

T = TypeVar("T")

_SETTINGS = {"device": "sim", "dtype": "float32", "random_weights": True}
_LIMITS = {"max_batch": 2, "max_context": 32}


def _decodes_audio(process: psutil.Process) -> bool:
    """All of a program's models share that process, so it outlasts each."""
    return process.status() != psutil.STATUS_ZOMBIE and any("/audio/" in part for part in process.cmdline())


class Trial:
    def __init__(self, run: Run, models: Path, hook: Callable[[str], None]) -> None:
        self._run, self._folder, self._hook = run, models / run.name, hook
        self.errors: list[Exception] = []
        """They are kept, as a caller might, so that any memory which they hold shows as a leak."""
        self.outputs: list[tuple[Call, list[Any]]] = []
        self.served_next = self.stopped = False
        self.fallbacks: tuple[str, ...] = ()
        self.problems: list[str] = []

    def perform(self, reached: Callable[[str], None] = lambda part: None) -> None:
        """`reached` hears the name of each part as it begins."""
        run = self._run
        if run.rank is None:
            state.attempt = self._hook
        else:
            fork_ranks(self._hook, run.rank)
        reached("load")
        settings = {**_SETTINGS, **_LIMITS, **run.settings}
        if settings.get("draft") == run.model:
            settings["draft"] = self._folder
        load = partial(omnihal.load, self._folder, **settings)
        if model := self._try(load) or self._try(load):
            with model:
                self._use(model, reached)
        else:
            self.stopped = True
        self._check_closed()

    def _try(self, action: Callable[[], T]) -> T | None:
        try:
            return action()
        except Exception as error:
            self.errors.append(error)
            return None

    def _use(self, model: omnihal.Model, reached: Callable[[str], None]) -> None:
        run = self._run
        reached("warm-up")
        if run.warm:
            model.warm_up()
        reached("sleep")
        if run.sleep_level:
            self._change_state(model, partial(model.sleep, run.sleep_level), asleep=True)
            self._change_state(model, model.wake, asleep=False)
        reached("calls")
        if run.under_test == "calls":
            self._call_together(model)
            self._try(model.stats)  # It waits for the steps in flight.
        reached("next")
        self.served_next = all(self._call(model, call) for call in (run.call, run.bystander) if call)
        if stats := self._try(model.stats):
            self.fallbacks = stats.fallbacks
            self._check_idle(stats)
        self.stopped = stats is None

    def _change_state(self, model: omnihal.Model, change: Callable[[], None], asleep: bool) -> None:
        before = len(self.errors)
        self._try(change)
        if len(self.errors) > before and not self._try(model.stats):  # The engine has stopped.
            return
        if model.asleep != (asleep == (len(self.errors) == before)):
            self.problems.append(f"asleep is {model.asleep}")
        if model.asleep and state.used_bytes:
            self.problems.append(f"{state.used_bytes} bytes stay on the device during the sleep")
        if len(self.errors) > before:
            self._try(change)

    def _call(self, model: omnihal.Model, call: Call) -> bool:
        if output := self._try(partial(call, model)):
            self.outputs.append((call, output))
        return bool(output)

    def _call_together(self, model: omnihal.Model) -> None:
        """The engine waits in its first capture for the bystander, so that every trial has the same steps."""
        call, bystander = self._run.call, self._run.bystander
        if bystander is None:
            self._call(model, call)
            return
        invited, submitted, submit = threading.Event(), threading.Semaphore(0), Client.submit

        def noted_submit(*arguments: Any, **options: Any) -> Any:
            handle = submit(*arguments, **options)
            submitted.release()
            return handle

        def hook(what: str) -> None:
            if what == "capture begin" and not invited.is_set():
                invited.set()
                submitted.acquire()
                submitted.acquire()
            self._hook(what)

        state.attempt = hook
        with mock.patch.object(Client, "submit", noted_submit), ThreadPoolExecutor(1) as other:
            other.submit(lambda: invited.wait() and self._call(model, bystander))
            self._call(model, call)
            invited.set()

    def _check_idle(self, stats: omnihal.Stats) -> None:
        """A slot that is held shows in the runs with a batch of one, whose next request then hangs."""
        held = {"pages": stats.total_pages - stats.free_pages, "requests": stats.running + stats.waiting}
        self.problems += [f"the idle engine holds {count} {what}" for what, count in held.items() if count]

    def _check_closed(self) -> None:
        for thread in threading.enumerate()[1:]:
            thread.join(10)
        held = {
            "bytes": state.used_bytes,
            "graphs": len(graph._graphs_alive) + len(captures),
            "threads": threading.active_count() - 1,
            "processes": sum(not _decodes_audio(child) for child in psutil.Process().children()),
        }
        self.problems += [f"the closed model leaves {count} {what}" for what, count in held.items() if count]
