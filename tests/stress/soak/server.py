"""`omnihal serve` as a child, seen from outside."""

import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ci import ROOT
from omnihal.platforms import Platform
from tests.stress.soak.growth import Usage

LOAD_SECONDS = 900
EXIT_SECONDS = 8
"""After this the server gives up on a clean exit, and its status does not say so."""


class Server:
    def __init__(self, arguments: Sequence[str], log: Path, platform: Platform) -> None:
        self._log, self._platform = log, platform
        with log.open("wb") as file:
            self._process = psutil.Popen(
                [sys.executable, "-m", "omnihal", "serve", *arguments, "--host", "127.0.0.1", "--port", "0"],
                cwd=ROOT,
                env={name: value for name, value in os.environ.items() if name != "OMNIHAL_API_KEY"},
                stdout=subprocess.DEVNULL,  # The access log.
                stderr=file,
            )

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_ready(self) -> int:
        """Returns the port."""
        deadline = time.monotonic() + LOAD_SECONDS
        while not (address := re.search(r"http://127\.0\.0\.1:(\d+) ", self.log())):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("the server did not start")
            time.sleep(0.2)
        return int(address[1])

    def usage(self) -> Usage:
        """The worker's figures include any other child's."""
        usage: defaultdict[str, float] = defaultdict(float)
        for process in (self._process, *self._process.children(recursive=True)):
            name = "Server" if process is self._process else "Worker"
            with suppress(psutil.Error):  # A child may have just ended.
                usage[f"{name} MiB"] += process.memory_info().rss / 2**20
                usage[f"{name} files"] += process.num_fds()
                usage[f"{name} threads"] += process.num_threads()
        info = self._platform.info
        if "memory" not in info.defaults and not info.simulated:  # The whole device's, whoever uses it.
            memory = self._platform.memory()
            usage["Device MiB"] = (memory.total - memory.free) / 2**20
        return usage

    def stop(self) -> list[str]:
        """Returns what was not clean about it."""
        children = self._process.children(recursive=True)
        self._process.terminate()
        try:
            status = self._process.wait(EXIT_SECONDS)
        except psutil.TimeoutExpired:
            return [f"the server still ran {EXIT_SECONDS} s after SIGTERM"]
        faults = [f"the server exited with status {status}"] if status else []
        return faults + [f"the server left {each} behind" for each in children if each.is_running()]

    def kill(self) -> None:
        """Its worker follows."""
        if self._process.poll() is None:
            self._process.kill()
            self._process.wait()
