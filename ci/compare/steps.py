"""Runs each step in a process of its own, so that it can crash or hang alone, and frees the device."""

import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ci import ROOT

_LINES_SHOWN, _LINE_LENGTH = 40, 400


class StepFailed(Exception):
    def __init__(self, step: str, cause: str, output: str = "") -> None:
        super().__init__(f"{step}: {cause}")
        self.step, self.cause, self.output = step, cause, output


class Steps:
    def __init__(self, reports: Path, name: str, timeout: float) -> None:
        """Starts from an empty folder, so that nothing of an earlier run counts."""
        self.folder = reports.absolute() / _file_name(name)
        self.work, self._timeout = self.folder / "work", timeout
        shutil.rmtree(self.folder, ignore_errors=True)
        self.work.mkdir(parents=True)

    def run(self, step: str, command: Sequence[str | Path], variables: Mapping[str, str] = {}) -> str:
        """Returns all that the command printed."""
        log = self.work / f"{_file_name(step)}.log"
        print(f"{step} (see {log})", file=sys.stderr, flush=True)
        with log.open("w") as file:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                )
            except OSError as error:
                raise StepFailed(step, str(error)) from None
        cause = self._wait(process)
        output = log.read_text(encoding="utf-8", errors="replace").rstrip()
        if cause:
            raise StepFailed(step, cause, output)
        return output

    def _wait(self, process: "subprocess.Popen[bytes]") -> str:
        try:
            status = process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            return f"stopped after {self._timeout:g} s; --timeout allows more"
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # Its workers too, which would hold the device.
            with suppress(subprocess.TimeoutExpired):  # A process inside a hung driver does not die.
                process.wait(10)
        if status < 0:
            return f"killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exit status {status}" if status else ""


def tail(output: str, lines: int = _LINES_SHOWN) -> str:
    # A line that is cut could leave half of a secret, which nothing would recognise.
    kept = output.strip().splitlines()[-lines:]
    return "\n".join(line if len(line) <= _LINE_LENGTH else _shortened(line) for line in kept)


def _shortened(line: str) -> str:
    return line[:_LINE_LENGTH].rpartition(" ")[0] + " ..."


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text)[:100]
