"""Spreads the checks over child processes, and replaces a child that crashes, hangs or spoils its device."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait

from omnihal.conformance.patterns import apply_expectations, select, unknown_expectations
from omnihal.conformance.process import ChildProcess
from omnihal.conformance.results import (
    Device,
    Entry,
    Opened,
    Outcome,
    Refused,
    Report,
    Result,
    Status,
    Target,
)
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.platforms.host_cores import host_cores
from omnihal.platforms.registry import child_environment

_MOST_DEFAULT_JOBS = 16
_BYTES_PER_JOB = 2 * 2**30  # Each child holds a context on the device.
_OPEN_SECONDS = 120  # A short timeout is meant for the checks, and not for importing torch.
_POLL_SECONDS = 0.2

_OPEN = Entry(
    "platform/open",
    "Make open_platform(NAME) work in a new process, with its info and a copy to the device and back. "
    "If the device takes few processes at once, lower --jobs.",
)


@dataclass(frozen=True)
class Plan:
    target: Target
    only: Sequence[str] = ()
    expected_failures: Sequence[str] = ()
    timeout: float = 300
    """Seconds for one check."""
    jobs: int | None = None


def run_kit(plan: Plan, show: Callable[[str], None] = lambda message: None) -> Report:
    run = _Run(plan, show)
    try:
        return run.report()
    finally:
        run.stop_children()


def schedule(entries: Sequence[Entry], warm_ups: Sequence[Entry]) -> list[Entry]:
    """Starts the longest checks, which are listed last, first. Those with warm-ups wait for the others."""

    def folder(entry: Entry) -> str:
        return entry.name.rpartition("/")[0]

    warmed = set(map(folder, entries)) & set(map(folder, warm_ups))
    checks = list(reversed(entries))
    checks.sort(key=lambda entry: (entry.last, folder(entry) in warmed))
    wanted = [entry for entry in reversed(warm_ups) if folder(entry) in warmed]
    return sorted(wanted + checks, key=lambda entry: not entry.first)


class _Run:
    def __init__(self, plan: Plan, show: Callable[[str], None]) -> None:
        self._plan, self._show = plan, show
        self._jobs = plan.jobs or min(host_cores(), _MOST_DEFAULT_JOBS)
        self.children: list[ChildProcess] = []
        self._idle: list[ChildProcess] = []
        self._results: dict[str, Result] = {}
        self._selected: list[Entry] = []
        self._title = ""

    def report(self) -> Report:
        plan = self._plan
        self._start_child()
        child, first = self._next_answer()
        if isinstance(first, Refused):
            raise DeviceUnavailable(first.reason)
        if isinstance(first, Outcome):
            self._record(_OPEN, first, child.started)
            simulated = bool(child_environment(plan.target.device, plan.target.simulate))
            device = Device(plan.target.device, "it does not open", simulated, {})
            return Report(device, tuple(self._results.values()))
        self._idle.append(child)
        entries = self._selected = select(first.entries, plan.only)
        self._title = first.device.title
        jobs = plan.jobs or max(1, min(self._jobs, first.free_bytes // _BYTES_PER_JOB))
        self._run([entry for entry in entries if entry.exclusive and not entry.last], jobs=1)
        shared = [entry for entry in entries if not entry.exclusive]
        self._run(schedule(shared, first.warm_ups if jobs > 1 else ()), jobs)
        if final := [entry for entry in entries if entry.exclusive and entry.last]:
            self.stop_children()  # They hold memory, and the last checks may have spoiled them.
            self._run(final, jobs=1)
        return Report(
            first.device,
            apply_expectations([self._results[entry.name] for entry in entries], plan.expected_failures),
            len(first.entries) - len(entries),
            unknown_expectations(first.entries, plan.expected_failures),
        )

    def stop_children(self) -> None:
        for child in self.children:  # All at once, since a device's context takes a while to go.
            child.kill()
        for child in self.children:
            child.stop()
        self.children, self._idle = [], []

    def _run(self, entries: Sequence[Entry], jobs: int) -> None:
        waiting = deque(entries)
        while any(entry.name not in self._results for entry in entries):
            while waiting and self._idle:
                self._idle.pop().run(waiting.popleft(), self._plan.timeout)
            opening = sum(child.entry is None for child in self.children)
            for _ in range(min(jobs - len(self.children), len(waiting) - opening)):
                self._start_child()
            self._show_progress()
            child, answer = self._next_answer()
            if isinstance(answer, Opened):
                self._idle.append(child)
                continue
            if isinstance(answer, Refused):
                answer = Outcome(Status.FAILED, answer.reason, fatal=True)
            if child.entry is not None:
                self._record(child.entry, answer, child.started)
            elif len(self.children) > 1:  # The device may take no more processes than it has.
                jobs = len(self.children) - 1
            else:
                for entry in waiting:
                    lost = Outcome(Status.FAILED, f"not run, as the device no longer opens: {answer.detail}")
                    self._record(Entry(entry.name, _OPEN.remedy), lost, time.monotonic())
            if answer.fatal:
                self.children.remove(child)
                child.stop()
            else:
                self._idle.append(child)

    def _start_child(self) -> None:
        threads, timeout = max(1, host_cores() // self._jobs), max(self._plan.timeout, _OPEN_SECONDS)
        self.children.append(ChildProcess(self._plan.target, threads, timeout))

    def _next_answer(self) -> tuple[ChildProcess, Opened | Refused | Outcome]:
        busy = [child for child in self.children if child not in self._idle]
        while True:
            for child in busy:
                if answer := child.answer():
                    return child, answer
            wait([child.connection for child in busy], _POLL_SECONDS)

    def _record(self, entry: Entry, outcome: Outcome, started: float) -> None:
        remedy = entry.remedy if outcome.status is Status.FAILED else ""
        seconds = round(time.monotonic() - started, 3)
        self._results[entry.name] = Result(entry.name, outcome.status, outcome.detail, remedy, seconds)

    def _show_progress(self) -> None:
        done = [self._results[entry.name] for entry in self._selected if entry.name in self._results]
        failed = sum(result.status is Status.FAILED for result in done)
        running = [child.entry.name for child in self.children if child.entry and child not in self._idle]
        counts = f"{len(done)} of {len(self._selected)} checks, {failed} failed"
        self._show("; ".join([f"Checking {self._title}: {counts}", *running[:1]]))
