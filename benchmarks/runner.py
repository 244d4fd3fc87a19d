"""Lets as many parts as the device holds load and compile side by side, and then times them one by one."""

import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass
from multiprocessing.connection import wait
from pathlib import Path
from time import monotonic
from typing import Any

from benchmarks.turn import Options, Part, run_part

LATE = "it was still compiling when the others' turns could wait no longer"
_GRACE_SECONDS = 40  # A turn is cut off this long after twice its estimate.
_EXIT_SECONDS = 10


@dataclass(frozen=True)
class Budget:
    gib: float
    seconds: float
    """Of the whole run."""
    patience: float
    """Seconds for which warm parts wait for the rest."""


class _Process:
    def __init__(self, part: Part, options: Options, log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.part, self.state = part, "cold"
        self.link, theirs = context.Pipe()
        self._process = context.Process(target=run_part, args=(part, options, theirs, log))
        self._process.start()
        theirs.close()

    def receive(self) -> tuple[str, Any]:
        try:
            return self.link.recv()
        except (EOFError, OSError):
            self._process.join(_EXIT_SECONDS)
            return "ended", f"its process ended with status {self._process.exitcode}"

    def close(self) -> None:
        if self.state != "ended":
            self.state = "ended"
            assert self._process.pid is not None
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()  # It may not have its group yet.
            self._process.join(_EXIT_SECONDS)
            self.link.close()


class Runner:
    def __init__(self, options: Options, budget: Budget, folder: Path) -> None:
        self._options, self._budget, self._folder = options, budget, folder
        self._begun = monotonic()
        self._parts: dict[str, dict[str, Any]] = {}

    def run(self, parts: Sequence[Part]) -> None:
        """In their order, as far as memory allows. One that was late or out of memory gets a second try."""
        self._parts = {part.name: {"error": "the run ended before its turn"} for part in parts}
        self._save()
        waiting, retried = list(parts), set()
        while waiting and self._now < self._budget.seconds:
            wave = self._take_wave(waiting)
            self._run_wave(wave)
            for part in wave:
                error = self._parts[part.name]["error"] or ""
                if (error == LATE or "out of memory" in error.lower()) and part.name not in retried:
                    retried.add(part.name)
                    waiting.append(part)

    @property
    def _now(self) -> float:
        return monotonic() - self._begun

    def _take_wave(self, waiting: list[Part]) -> list[Part]:
        wave = [waiting.pop(0)]
        while waiting and sum(part.gib for part in wave) + waiting[0].gib <= self._budget.gib:
            wave.append(waiting.pop(0))
        return wave

    def _run_wave(self, wave: Sequence[Part]) -> None:
        deadline, log = self._budget.seconds, self._folder / "log.txt"
        self._say("starting " + ", ".join(part.name for part in wave))
        with ExitStack() as stack:
            processes = [stack.enter_context(closing(_Process(part, self._options, log))) for part in wave]
            impatient = self._now + self._budget.patience
            while cold := [process for process in processes if process.state == "cold"]:
                turns = sum(process.part.seconds for process in processes if process.state == "warm")
                if not self._listen(cold, min(impatient, deadline - turns) if turns else deadline):
                    for process in cold:
                        self._end(process, LATE)
            for process in processes:
                if process.state == "warm" and self._now < deadline:
                    self._give_turn(process)

    def _give_turn(self, process: _Process) -> None:
        until = min(self._now + 2 * process.part.seconds + _GRACE_SECONDS, self._budget.seconds)
        with suppress(OSError):  # `_listen` finds out why.
            process.link.send(None)
        while process.state != "ended":
            if not self._listen([process], until):
                self._end(process, "its turn was cut off")

    def _listen(self, processes: Sequence[_Process], until: float) -> bool:
        """False if none has spoken by then."""
        spoken = wait([process.link for process in processes], max(until - self._now, 0))
        for process in (process for process in processes if process.link in spoken):
            kind, content = process.receive()
            if kind == "warm":
                process.state = kind
                self._say(f"{process.part.name} is warm")
            elif kind == "figures":
                self._parts[process.part.name].update(content)
                self._save()
            else:
                self._end(process, content)
        return bool(spoken)

    def _end(self, process: _Process, error: str | None) -> None:
        process.close()
        self._parts[process.part.name]["error"] = error
        self._save()
        self._say(f"{process.part.name} {f'failed: {error[:300]}' if error else 'is done'}")

    def _save(self) -> None:
        draft = self._folder / "results.draft"
        draft.write_text(json.dumps({"options": asdict(self._options), "parts": self._parts}, indent=1))
        draft.replace(self._folder / "results.json")

    def _say(self, text: str) -> None:
        print(f"{self._now:4.0f} s: {text}", file=sys.stderr, flush=True)
