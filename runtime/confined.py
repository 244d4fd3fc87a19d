"""Works on a caller's grammar or audio in a child process, under caps on time and memory.

Nothing inside a process can stop a compiler or a decoder in the middle of a C call.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from omnihal.runtime.errors import EngineError

MOST_SECONDS = 5
"""For each call. Of the processor's time, so that a busy machine refuses no more than an idle one."""
MOST_BYTES = 2**30

# The timer's signal has no handler, so it ends the process wherever that is. Windows has no such timer and no
# limits. There faulthandler's thread ends it, by the clock and with status 1.
_HOST = """
import sys
script, seconds, most, *sys.path[:] = sys.argv[1:]
import contextlib, faulthandler, json, os, runpy, signal
if hasattr(signal, "setitimer"):
    import resource
    for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, int(most))):
        with contextlib.suppress(ValueError):  # A lower limit holds already.
            resource.setrlimit(limit, (value, value))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    start = lambda: signal.setitimer(signal.ITIMER_PROF, float(seconds))
    stop = lambda: signal.setitimer(signal.ITIMER_PROF, 0)
else:
    start = lambda: faulthandler.dump_traceback_later(float(seconds), exit=True)
    stop = faulthandler.cancel_dump_traceback_later
for line in sys.stdin.buffer:
    try:
        answer = globals().get("answer") or runpy.run_path(script)["answer"]
        start()
        reply = json.dumps({"value": answer(*json.loads(line))})
    except MemoryError:
        os.abort()
    except Exception as error:
        reply = json.dumps({"error": f"{type(error).__name__}: {error}"[:300]})
    stop()
    print(reply, flush=True)
    del line, reply
"""


class TooCostly(Exception):
    def __str__(self) -> str:
        return f"takes too much time or memory (over {MOST_SECONDS} s or {MOST_BYTES >> 20} MiB)"


class Raised(Exception):
    """The script's own exception, as text."""


class Confined:
    """Calls `answer` in a script that imports nothing of ours, and so starts in milliseconds.

    Arguments and results are JSON. Calls take turns in one child, which starts when it is needed. After
    `close`, no child outlasts its call.
    """

    def __init__(self, script: Path) -> None:
        self._script, self._closed = script, False
        self._child: _Child | None = None
        # One for each process, since a fork lacks the thread that held its parent's.
        self._locks: dict[int, threading.Lock] = defaultdict(threading.Lock)

    def __call__(self, *arguments: object) -> Any:
        request = json.dumps(arguments).encode() + b"\n"
        with self._locks[os.getpid()]:
            child, self._child = self._child, None
            if child is None or not child.is_ours:
                child = _Child(self._script)
            try:
                reply = child.ask(request)
            except BaseException:  # After Ctrl-C, say, its reply would go to the next caller.
                child.end()
                raise
            self._child = child
        if self._closed:
            self.close()
        if "error" in reply:
            raise Raised(reply["error"])
        return reply["value"]

    def close(self) -> None:
        self._closed = True
        with self._locks[os.getpid()]:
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
                start_new_session=True,  # So that a terminal's Ctrl-C does not end the child.
            )
        except OSError as error:
            raise EngineError(f"{self._name} does not start: {error}") from error
        self._parent = os.getpid()
        self.end = weakref.finalize(self, _end, self._process, self._parent)

    @property
    def is_ours(self) -> bool:
        """False once it has ended, and in a fork of its parent."""
        return self._parent == os.getpid() and self._process.poll() is None

    def ask(self, request: bytes) -> Any:
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):  # If the child has ended, its exit status says why.
            self._process.stdin.write(request)
            self._process.stdin.flush()
        if (line := self._process.stdout.readline()).endswith(b"\n"):
            return json.loads(line)
        if _ran_into_a_cap(status := self._process.wait()):
            raise TooCostly
        raise EngineError(f"{self._name} ended with status {status}")


def _ran_into_a_cap(status: int) -> bool:
    if not hasattr(signal, "SIGPROF"):
        return status == 1
    return -status in (signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV, signal.Signals["SIGBUS"])


def _end(process: "subprocess.Popen[bytes]", parent: int) -> None:
    if os.getpid() == parent:  # In a fork, a pipe may be locked by a thread that is gone.
        with suppress(OSError), process:  # Leaving closes the pipes, and waits.
            process.kill()
