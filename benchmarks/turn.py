"""A part of the run, and its side of the link to the runner."""

import importlib
import os
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Part:
    name: str
    function: str
    """`module:name`. It takes a `Turn` and the arguments."""
    gib: float
    """The device memory that it may take."""
    seconds: float
    """About how long its turn lasts."""
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Options:
    device: str
    tiny: bool


@dataclass(frozen=True)
class Turn:
    options: Options
    _runner: Connection

    def wait(self) -> None:
        """Call it when warm and idle. Once it returns, no other part is working."""
        self._runner.send(("warm", None))
        self._runner.recv()

    def record(self, **figures: Any) -> None:
        self._runner.send(("figures", figures))


def run_part(part: Part, options: Options, runner: Connection, log: Path) -> None:
    """The program of a part's process. It leads a group, so that what it starts is ended with it."""
    os.setpgid(0, 0)
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    try:
        module, name = part.function.split(":")
        getattr(importlib.import_module(module), name)(Turn(options, runner), **part.arguments)
    except Exception as error:
        print(f"{part.name} failed:\n{traceback.format_exc()}", flush=True)
        runner.send(("ended", f"{type(error).__name__}: {error}"))
    else:
        runner.send(("ended", None))
