"""A worker in processes of its own, one for each rank. `child_process.py` is their program.

Messages are pickled over socket pairs that only their two ends hold. Each side sees the other's end,
however sudden, as the end of that socket.
"""

import logging
import socket
import subprocess
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory

from omnihal.platforms.errors import Error, describe
from omnihal.runtime.board import Board
from omnihal.runtime.child_link import Seat, start_child
from omnihal.runtime.errors import EngineError
from omnihal.runtime.inbox import CLOSED, Inbox
from omnihal.runtime.loaded_model import Job
from omnihal.runtime.messages import Close, Fault, Ready, Stopped
from omnihal.runtime.watchdog import Watchdog
from omnihal.runtime.worker import Send

log = logging.getLogger("omnihal")

EXIT_SECONDS = 10
ECHO_SECONDS = 2
"""How long the first cause may take to arrive after a peer's echo of it."""


def work_in_children(job: Job, inbox: Inbox, send: Send) -> None:
    """As `worker.work`. No child is left when it sends `Stopped`."""
    try:
        with ExitStack() as stack:
            error = _Children(job, inbox, stack).relay(send)
    except Exception as raised:
        error = EngineError(f"the worker process does not start: {describe(raised)}")
    send(Stopped(error))


class _Children:
    def __init__(self, job: Job, inbox: Inbox, stack: ExitStack) -> None:
        settings, self._job, self._inbox = job.settings, job, inbox
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._threads: list[threading.Thread] = []
        self._ready = self._closing = False
        self._ended = threading.Event()
        self._killed_for: Error | None = None
        self._watchdog = folder = None
        if settings.ranks > 1:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="omnihal-ranks-")))
            self._watchdog = Watchdog(Board(folder, settings.ranks), settings.rank_timeout)
        stack.callback(self._end)
        with ExitStack() as ours:  # Only the ranks may go on holding the links between them.
            pairs = [
                [ours.enter_context(end) for end in socket.socketpair()] for _ in range(1, settings.ranks)
            ]
            for rank, links in enumerate([[first for first, _ in pairs], *([other] for _, other in pairs)]):
                # It prints to standard error, since the parent's standard output may be carrying its results.
                program = ["-m", "omnihal.runtime.child_process"]
                process, connection = start_child(program, settings.device, settings.simulate, output=2)
                self._processes.append(process)
                self._connections.append(connection)
                Seat(rank, folder).give(connection, links)
        self._start(self._forward)
        if self._watchdog:
            self._start(self._watch)

    def relay(self, send: Send) -> Error:
        """Passes replies and logs on, and returns the first cause of the worker's end."""
        live = {connection: rank for rank, connection in enumerate(self._connections)}
        last: Error | None = None
        echo: Error | None = None
        while live and (readable := wait(live, ECHO_SECONDS if echo else None)):
            for connection in [each for each in live if each in readable]:
                try:
                    message = connection.recv()
                except Exception:  # Whatever breaks the connection, the callers must hear of it.
                    return self._killed_for or self._ended_unexpectedly(live[connection])
                if isinstance(message, Fault) and not message.echo:
                    return self._cause(message.error)
                if isinstance(message, Fault):
                    echo = echo or message.error
                elif isinstance(message, Stopped):
                    last = message.error
                    del live[connection]
                elif isinstance(message, logging.LogRecord):
                    log.log(message.levelno, "%s", message.msg)
                else:
                    self._note_ready(isinstance(message, Ready))
                    send(message)
        if echo:
            return self._cause(echo)
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)
        assert last is not None
        return last

    def _note_ready(self, ready: bool) -> None:
        self._ready |= ready
        if ready and self._watchdog:
            self._watchdog.loading = False

    def _cause(self, error: Error) -> Error:
        """Only a load's error keeps its type: a running request is not at fault for a rank's end."""
        if self._closing:
            return EngineError(CLOSED)
        return EngineError(str(error)) if self._ready else error

    def _ended_unexpectedly(self, rank: int) -> Error:
        process = self._processes[rank]
        with suppress(subprocess.TimeoutExpired):
            process.wait(EXIT_SECONDS)
        process.kill()
        error = f"the worker process ended unexpectedly, with status {process.wait()}"
        return EngineError(f"rank {rank}: {error}" if self._watchdog else error)

    def _start(self, target: Callable[[], None]) -> None:
        thread = threading.Thread(target=target, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _forward(self) -> None:
        with suppress(OSError):
            for connection in self._connections:
                connection.send(self._job)
            while not self._closing:
                command = self._inbox.get()
                self._closing = isinstance(command, Close)
                if self._watchdog:
                    self._watchdog.expect_command()
                self._connections[0].send(command)
            if not self._ended.wait(EXIT_SECONDS if self._ready else 0):
                self._kill(EngineError(CLOSED))

    def _watch(self) -> None:
        assert self._watchdog is not None
        if stall := self._watchdog.await_stall():
            self._kill(stall)

    def _kill(self, cause: Error | None) -> None:
        self._killed_for = self._killed_for or cause
        for process in self._processes:
            process.kill()

    def _end(self) -> None:
        self._ended.set()
        self._inbox.put(Close())
        if self._watchdog:
            self._watchdog.close()
        self._kill(None)
        for process in self._processes:
            process.wait()
        for thread in self._threads:
            thread.join()
        for connection in self._connections:
            connection.close()
