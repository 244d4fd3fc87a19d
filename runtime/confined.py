"""Runs what a checkpoint or a caller supplies in a child process, under caps on time and memory.

Nothing inside a process can stop a regular expression, a template or a compiler in the middle of a C call.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from omnihal.runtime.errors import EngineError

MOST_SECONDS = 5
"""For each call. Of the processor's time, so that a busy machine refuses no more than an idle one."""
MOST_BYTES = 2**30

# The timer's signal has no handler, so it ends the process wherever that is.
_HOST = """
import sys
script, seconds, most, *sys.path[:] = sys.argv[1:]
import contextlib, json, os, resource, runpy, signal
for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, int(most))):
    with contextlib.suppress(ValueError):  # A lower limit holds already.
        resource.setrlimit(limit, (value, value))
signal.signal(signal.SIGPROF, signal.SIG_DFL)
for line in sys.stdin.buffer:
    try:
        answer = globals().get("answer") or runpy.run_path(script)["answer"]
        signal.setitimer(signal.ITIMER_PROF, int(seconds))
        reply = json.dumps({"value": answer(*json.loads(line))})
    except MemoryError:
        os.abort()
    except Exception as error:
        reply = json.dumps({"error": f"{type(error).__name__}: {error}"[:300]})
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(reply, flush=True)
"""


class TooCostly(Exception):
    def __str__(self) -> str:
        return f"takes too much time or memory (over {MOST_SECONDS} s or {MOST_BYTES >> 20} MiB)"


class Raised(Exception):
    """The script's own exception, as text."""


class Confined:
    """Calls `answer` in a script that imports nothing of ours, and so starts in milliseconds.

    Arguments and results are JSON. Calls take turns in one child, which starts when it is needed.
    """

    def __init__(self, script: Path) -> None:
        self._script, self._lock = script, threading.Lock()
        self._child: _Child | None = None

    def __call__(self, *arguments: object) -> Any:
        request = json.dumps(arguments).encode() + b"\n"
        with self._lock:
            child, self._child = self._child, None
            if child is None or not child.is_ours:
                child = _Child(self._script)
            try:
                reply = child.ask(request)
            except BaseException:  # After Ctrl-C, say, its reply would go to the next caller.
                child.end()
                raise
            self._child = child
        if "error" in reply:
            raise Raised(reply["error"])
        return reply["value"]

    def close(self) -> None:
        with self._lock:
            if self._child:
                self._child.end()


class _Child:
    def __init__(self, script: Path) -> None:
        self._name = f"the process that runs {script.name}"
        arguments = map(str, (script, MOST_SECONDS, MOST_BYTES, *sys.path))
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-c", _HOST, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # A terminal's Ctrl-C is no verdict.
            )
        except OSError as error:
            raise EngineError(f"{self._name} does not start: {error}") from error
        self.end = weakref.finalize(self, _end, self._process)
        self._parent = os.getpid()

    @property
    def is_ours(self) -> bool:
        """False once it has ended, and in a fork of its parent."""
        return self._parent == os.getpid() and self._process.poll() is None

    def ask(self, request: bytes) -> Any:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # Its status says why.
            self._process.stdin.write(request)
            self._process.stdin.flush()
        if (line := self._process.stdout.readline()).endswith(b"\n"):
            return json.loads(line)
        if -(status := self._process.wait()) in (
            signal.SIGPROF,
            signal.SIGABRT,
            signal.SIGSEGV,
            signal.SIGBUS,
        ):
            raise TooCostly
        raise EngineError(f"{self._name} ended with status {status}")


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:  # Leaving closes the pipes, and waits.
        process.kill()
