"""Runs jobs side by side, and says how each ended."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from threading import Event

from ci import ROOT
from ci.matrix import Job
from ci.needs import ABSENT

_PYTEST_COUNTS = re.compile(r"^(\d+ (?:passed|failed|skipped|errors?)\b.*?) in [\d.]+s", re.MULTILINE)


class Status(Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Result:
    job: str
    status: Status
    seconds: float
    detail: str


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Runner:
    def __init__(self, at_once: int, reports: Path) -> None:
        self._at_once, self._reports = at_once, reports
        self._stopping = Event()

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        """Prints each job's output whole, as it ends. `reports` has it meanwhile."""
        self._reports.mkdir(parents=True, exist_ok=True)
        threads = max(1, cores() // min(self._at_once, len(jobs)))
        with ThreadPoolExecutor(self._at_once) as pool:
            futures = [pool.submit(self._run_job, job, _variables(job, threads)) for job in jobs]
            try:
                for future in as_completed(futures):
                    result = future.result()
                    print(
                        f"\n--- {result.job}: {result.status.value}\n{self._output(result.job)}", flush=True
                    )
            finally:
                self._stopping.set()  # Ctrl-C ends the running commands, and no other may start.
        return [future.result() for future in futures]

    def _run_job(self, job: Job, variables: Mapping[str, str]) -> Result:
        start = time.monotonic()
        self._log(job.name).write_text("")
        present = self._call(job, job.needs, variables) if job.needs else 0
        if present == ABSENT:
            status, detail = Status.NOT_RUN, self._output(job.name).splitlines()[-1]
        else:
            failed = [job.needs] if present else [c for c in job.commands if self._call(job, c, variables)]
            status = Status.FAILED if failed else Status.PASSED
            counts = _PYTEST_COUNTS.findall(self._output(job.name))[-1:]
            detail = "; ".join([*counts, *(f"failed: {command}" for command in failed)])
        return Result(job.name, status, time.monotonic() - start, detail)

    def _call(self, job: Job, command: str, variables: Mapping[str, str]) -> int:
        if self._stopping.is_set():
            return 1
        program, *arguments = shlex.split(command)
        with self._log(job.name).open("a") as log:
            print(f"$ {command}", file=log, flush=True)
            try:
                return subprocess.call(
                    [sys.executable if program == "python" else program, *arguments],
                    cwd=ROOT,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            except OSError as error:
                print(error, file=log)
                return 1

    def _log(self, name: str) -> Path:
        return self._reports / f"{name}.log"

    def _output(self, name: str) -> str:
        return self._log(name).read_text(errors="replace").rstrip()


def _variables(job: Job, threads: int) -> dict[str, str]:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    variables = {**os.environ, "PATH": path, "OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"}
    if job.simulated:
        variables["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # A vendor's backend would take the one slot.
    return variables


def summary(results: Sequence[Result]) -> str:
    width = max(len(result.job) for result in results)
    lines = [f"{'job':<{width}}  result   seconds"]
    lines += [
        f"{r.job:<{width}}  {r.status.value:<7}  {r.seconds:7.0f}  {r.detail}".rstrip() for r in results
    ]
    return "\n".join(lines)
