"""Times several programs at the same work on this processor, each in a process of its own, in turns."""

import importlib.util
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

Timer = Callable[[], float]
"""Does the work once, and gives its outputs a second."""
Started = tuple[Timer, str]
"""With a note on what runs."""


@dataclass(frozen=True)
class Entrant:
    name: str
    start: Callable[[ExitStack], Started]
    needs: tuple[str, ...] = ()


@dataclass
class Figures:
    work: str
    name: str
    note: str
    rates: list[float] = field(default_factory=list)
    """Empty for an entrant that is not installed."""


def _compete(entrant: Entrant, threads: int, link: Connection, log: Path) -> None:
    """A process each: several OpenMP teams in one would make all of them sleep between steps."""
    with log.open("wb") as file:  # Peers print as they load, from C too.
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    torch.set_num_threads(threads)
    with ExitStack() as stack:
        timer, note = entrant.start(stack)
        timer()
        link.send(note)
        while link.recv():
            link.send(timer())


class _Runner:
    """An entrant's process. What it prints is shown only if it fails."""

    def __init__(self, entrant: Entrant, threads: int, log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._name, self._log, (self._link, theirs) = entrant.name, log, context.Pipe()
        log.touch()
        with theirs:
            self._process = context.Process(
                target=_compete, args=(entrant, threads, theirs, log), daemon=True
            )
            self._process.start()
        self.note: str = self._answer()

    def rate(self) -> float:
        self._link.send(True)
        return self._answer()

    def stop(self) -> None:
        self._link.send(False)
        self._process.join()

    def _answer(self) -> Any:
        try:
            return self._link.recv()
        except EOFError:
            self._process.join()
            printed = self._log.read_text(errors="replace")
            sys.exit(f"{printed}{self._name} failed with exit status {self._process.exitcode}")


def run_race(title: str, entrants: Sequence[Entrant], threads: int, repeats: int) -> list[Figures]:
    """Each warms up as it starts. Then every round runs each once."""
    race, running = [], []
    with tempfile.TemporaryDirectory() as logs:
        for entrant in entrants:
            if absent := [module for module in entrant.needs if importlib.util.find_spec(module) is None]:
                race.append(Figures(title, entrant.name, f"not installed: {', '.join(absent)}"))
                continue
            runner = _Runner(entrant, threads, Path(logs) / entrant.name)
            race.append(Figures(title, entrant.name, runner.note))
            running.append((race[-1], runner))
        for figures, runner in running * repeats:
            figures.rates.append(runner.rate())
        for _, runner in running:
            runner.stop()
    return race
