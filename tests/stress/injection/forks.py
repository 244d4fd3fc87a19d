"""Processes that fork from this one, which has imported and compiled all that they need."""

import faulthandler
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from omnihal.platforms.sim.state import state
from omnihal.runtime.worker import children
from omnihal.runtime.worker.child_process import serve

T = TypeVar("T")
R = TypeVar("R")

HANG_SECONDS = 120

_FORK = multiprocessing.get_context("fork")


def each_in_a_fork(work: Callable[[T], R], items: Iterable[T], jobs: int) -> Iterator[tuple[T, R | None]]:
    """None where the process hung or crashed. It has then printed its stacks."""
    running: dict[Any, tuple[T, Any]] = {}
    waiting = list(items)[::-1]
    while waiting or running:
        while waiting and len(running) < jobs:
            ours, theirs = _FORK.Pipe(duplex=False)
            with theirs:
                (process := _FORK.Process(target=_answer, args=(work, waiting[-1], theirs))).start()
            running[ours] = waiting.pop(), process
        connection: Any
        for connection in wait(running):
            item, process = running.pop(connection)
            with connection:
                try:
                    result = connection.recv()
                except EOFError:
                    result = None
            process.join()
            yield item, result


def _answer(work: Callable[[T], R], item: T, connection: Connection) -> None:
    faulthandler.register(signal.SIGALRM, file=2, chain=True)
    signal.alarm(HANG_SECONDS)
    connection.send(work(item))


class _Rank:
    """As much of `Popen` as a rank's parent uses."""

    def __init__(self, connection: Connection, hook: Callable[[str], None] | None) -> None:
        self._status: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.closerange(3, connection.fileno())  # Each socket must have only its two ends.
                os.closerange(connection.fileno() + 1, 1024)
                state.attempt = hook or state.attempt
                serve(connection)
            finally:
                os._exit(0)

    def kill(self) -> None:
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self, timeout: float | None = None) -> int:
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status


def fork_ranks(hook: Callable[[str], None], hooked: int) -> None:
    """From now on this process forks its models' two ranks, and one of them has the hook."""
    started: list[_Rank] = []

    def start_child(*arguments: object, **options: object) -> tuple[_Rank, Connection]:
        ours, theirs = _FORK.Pipe()
        with theirs:
            started.append(_Rank(theirs, hook if len(started) % 2 == hooked else None))
        return started[-1], ours

    vars(children)["start_child"] = start_child
