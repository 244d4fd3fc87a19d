"""Runs a subject's cases in a child, and watches from outside what each one costs."""

import re
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import get_context
from os import getpid
from pathlib import Path
from typing import Any

import psutil

from ci.limits.subject import MIB, Attempt, Case, Subject

MOST_BYTES = 1280 * MIB
"""Of growth, for all of a subject's processes together."""
RLIMIT_DATA = 4096 * MIB
"""For each process, with its libraries, its threads' stacks and its input. The kernel holds it."""
MOST_SECONDS = 10
"""Of the processor's time, which does not depend on what else the machine runs."""
DEADLINE = 120
"""Seconds on the clock, for any step. Then the subject is killed."""


@dataclass
class Result:
    case: Case
    refusal: str = ""
    seconds: float = 0
    growth: int = 0
    fault: str = ""


class _Child:
    """The state of the subject's process."""

    subject: Subject
    attempt: Attempt

    @classmethod
    def open(cls, kind: type[Subject], folder: Path) -> int:
        resource.setrlimit(resource.RLIMIT_DATA, (RLIMIT_DATA, RLIMIT_DATA))
        cls.subject = kind(folder)
        return cls.subject.pid

    @classmethod
    def prepare(cls, index: int) -> None:
        cls.attempt = cls.subject.prepare(**cls.subject.cases[index].arguments())

    @classmethod
    def feed(cls) -> str | None:
        return cls.attempt()

    @classmethod
    def sample(cls) -> object:
        return cls.subject.sample()


class Trial:
    """After a result with a fault, close it and make another."""

    def __init__(self, kind: type[Subject], folder: Path) -> None:
        self._kind, self._pool = kind, ProcessPoolExecutor(1, get_context("spawn"))
        self._child = self._watched = psutil.Process(self._call(getpid))
        try:
            self._watched = psutil.Process(self._call(_Child.open, kind, folder))
            self._sample = self._call(_Child.sample)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for process in _family(self._child) + _family(self._watched):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._pool.shutdown()

    def run(self, index: int) -> Result:
        result = Result(self._kind.cases[index])
        try:
            self._call(_Child.prepare, index)
            refusal = self._feed(result)
            result.refusal = refusal or ""
            if refusal is None:
                result.fault = "accepted"
            elif not re.search(result.case.says, refusal):
                result.fault = f"the refusal does not say {result.case.says!r}"
            elif self._call(_Child.sample) != self._sample:
                result.fault = "the next request gave another result"
        except Exception as error:
            result.fault = f"{type(error).__name__}: {error}"
        return result

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self._pool.submit(function, *arguments).result(DEADLINE)

    def _feed(self, result: Result) -> str | None:
        (memory, seconds), deadline = self._usage(), time.monotonic() + DEADLINE
        fed, done = self._pool.submit(_Child.feed), False
        while not done:
            done, (memory_now, seconds_now) = bool(wait([fed], 0.005).done), self._usage()
            result.growth = max(result.growth, memory_now - memory)
            result.seconds = max(seconds_now - seconds, 0)
            if result.growth > MOST_BYTES:
                raise MemoryError(f"over {MOST_BYTES // MIB} MiB")
            if result.seconds > MOST_SECONDS or time.monotonic() > deadline:
                raise TimeoutError(f"over {MOST_SECONDS} s of the processor's, or {DEADLINE} s in all")
        return fed.result()

    def _usage(self) -> tuple[int, float]:
        """Resident bytes, and the processor's seconds with those of children that have ended."""
        memory, seconds = 0, 0.0
        for process in _family(self._watched):
            with suppress(psutil.NoSuchProcess):
                # Until its exec, a new child shows all of its parent's memory.
                if process == self._watched or process.cmdline() != self._watched.cmdline():
                    memory += process.memory_info().rss
                seconds += sum(process.cpu_times()[:4])
        return memory, seconds


def _family(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []
