"""The parent's handle on one child. Whatever becomes of the child, a question gets an answer."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

from omnihal.conformance.results import Entry, Opened, Outcome, Refused, Status, Target
from omnihal.runtime.worker.child_link import start_child

_EXIT_SECONDS = 10
_TAIL_BYTES = 16_384


class ChildProcess:
    def __init__(self, target: Target, threads: int, timeout: float) -> None:
        """Asks the child to open the platform. It ends with the calling thread, if not before."""
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        self._process, self.connection = start_child(
            ["-u", "-m", "omnihal.conformance.child"],
            target.device,
            target.simulate,
            self._output.fileno(),
            defaults={"OMP_NUM_THREADS": str(threads)},
        )
        self.entry: Entry | None = None
        """The check that it runs. None while it opens the platform."""
        self._ask(target, timeout)

    def run(self, entry: Entry, timeout: float) -> None:
        self.entry = entry
        self._ask(entry.name, timeout)

    def _ask(self, message: Target | str, timeout: float) -> None:
        self.started, self._timeout = time.monotonic(), timeout
        self._output_start = os.fstat(self._output.fileno()).st_size
        with suppress(OSError):  # `answer` finds that the child has gone.
            self.connection.send(message)

    def answer(self) -> Opened | Refused | Outcome | None:
        """None while the child is at work. Does not wait."""
        ended = self._process.poll() is not None  # A process that it forked may keep the socket open.
        if self.connection.poll():
            with suppress(EOFError, OSError):
                message: Opened | Refused | Outcome = self.connection.recv()
                return message
        elif not ended:
            if time.monotonic() - self.started < self._timeout:
                return None
            return Outcome(Status.FAILED, f"it hangs: no answer in {self._timeout:g} s (see --timeout)", True)
        return Outcome(Status.FAILED, f"it crashes the process ({self._ending()}){self._last_words()}", True)

    def _ending(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(_EXIT_SECONDS)
            return signal.strsignal(-status) or f"signal {-status}" if status < 0 else f"exit status {status}"
        return "it closed its connection"

    def _last_words(self) -> str:
        """What it printed last, and the innermost line of faulthandler's report."""
        self._output.seek(max(self._output_start, os.fstat(self._output.fileno()).st_size - _TAIL_BYTES))
        text = self._output.read(_TAIL_BYTES).decode(errors="replace")
        printed, _, report = text.partition("Fatal Python error")
        place = re.search(r'File "(.+)", line (\d+)', report)
        last_line = "".join(printed.strip().splitlines()[-1:])[:300]
        return (f" at {place[1]}:{place[2]}" if place else "") + (f": {last_line}" if last_line else "")

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        with suppress(subprocess.TimeoutExpired):  # A process that is stuck in a driver cannot be reaped.
            self._process.wait(_EXIT_SECONDS)
        self.connection.close()
        self._output.close()
