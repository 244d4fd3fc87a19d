"""A worker in processes of its own, one for each rank, or for the one that a launcher gave this process.

`child_process.py` is their program. Messages to and from them are pickled over socket pairs that only
their two ends hold. Each side sees the other's end, however sudden, as the end of that socket.
"""

import logging
import math
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from omnihal.platforms.errors import Error, describe
from omnihal.platforms.rendezvous import FileRendezvous
from omnihal.runtime.distributed.launch import Launch
from omnihal.runtime.distributed.lockstep import blame
from omnihal.runtime.distributed.network import LOOPBACK, interface_of
from omnihal.runtime.distributed.peers import Seat
from omnihal.runtime.distributed.watchdog import Watchdog
from omnihal.runtime.engine.loaded_model import Job
from omnihal.runtime.errors import EngineError
from omnihal.runtime.messages import Close, Command, Ready, Reply, Stopped
from omnihal.runtime.worker.child_link import as_socket, hang_up, start_child
from omnihal.runtime.worker.commands import Send
from omnihal.runtime.worker.inbox import CLOSED, Inbox
from omnihal.runtime.worker.launched_ranks import LaunchedRanks
from omnihal.runtime.worker.liveness import Liveness, Pulse
from omnihal.runtime.worker.wire import receive_all, unpack

log = logging.getLogger("omnihal")

EXIT_SECONDS = 10
ECHO_SECONDS = 2
"""How long to wait for a failed rank's own error, after another rank has reported losing touch with it."""


def work_in_children(jobs: Sequence[Job], inbox: Inbox, send: Send) -> None:
    """As `commands.work`. No child is left when it sends `Stopped`."""
    settings, launched = jobs[0].settings, None
    try:
        with ExitStack() as stack:
            seats: Sequence[Seat | None] = [None]
            if settings.launched:
                launched = LaunchedRanks(launch := Launch.read(settings), settings, inbox.check_open)
                seats = [Seat(launch.rank, launch.local_rank, launch.local_ranks, launched.rendezvous)]
            elif settings.ranks > 1:
                folder = Path(stack.enter_context(TemporaryDirectory(prefix="omnihal-ranks-")))
                rendezvous = FileRendezvous(folder / "store", interface_of(LOOPBACK))
                seats = [Seat(rank, rank, settings.ranks, rendezvous) for rank in range(settings.ranks)]
            error = _Children(jobs, inbox, stack, seats, launched).relay(send)
    except Error as raised:
        error = raised
    except Exception as raised:
        error = EngineError(f"the worker process does not start: {describe(raised)}")
    send([Stopped(launched.settle(error) if launched else error)])


class _Children:
    def __init__(
        self,
        jobs: Sequence[Job],
        inbox: Inbox,
        stack: ExitStack,
        seats: Sequence[Seat | None],
        launched: LaunchedRanks | None,
    ) -> None:
        """The only worker process has no seat."""
        settings, self._jobs, self._inbox = jobs[0].settings, jobs, inbox
        self._ranks = [seat.rank if seat else 0 for seat in seats]
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._threads: list[threading.Thread] = []
        self._ready = self._closing = False
        self._ended = threading.Event()
        self._killed_for: Error | None = None
        self._watchdog = Watchdog(settings) if settings.ranks > 1 else None
        stack.callback(self._end)
        for seat in seats:
            # It prints to standard error, since the parent's standard output may be carrying its results.
            program = ["-m", "omnihal.runtime.worker.child_process"]
            process, connection = start_child(program, settings.device, settings.simulate, output=2)
            self._processes.append(process)
            self._connections.append(connection)
            connection.send(seat)
        self._links = [stack.enter_context(as_socket(connection)) for connection in self._connections]
        self._liveness = [Liveness(process.pid) for process in self._processes]
        self._start(self._forward)
        for child in range(len(seats)):
            self._start(partial(self._watch_process, child))
        if self._watchdog and self._ranks[0] == 0:
            self._start(self._watch_ranks)
        if launched:
            self._start(partial(self._watch_others, launched))

    def relay(self, send: Send) -> Error:
        """Passes replies and logs on, and returns the first cause of the worker's end."""
        live = {link: child for child, link in enumerate(self._links)}
        last: Error | None = None
        echo: Error | None = None
        deadline = math.inf
        while live and monotonic() < deadline:
            readable = wait(live, deadline - monotonic() if echo else None) if self._watchdog else live
            for link, child in [each for each in live.items() if each[0] in readable]:
                try:
                    messages = receive_all(link)
                except Exception:  # Whatever breaks the connection, the callers must hear of it.
                    return self._killed_for or self._ended_unexpectedly(child)
                replies: list[Reply] = []
                for message in messages:
                    if isinstance(message, list):
                        replies += unpack(message)
                        if isinstance(message[0], Ready):
                            self._note_ready(message[0])
                    elif isinstance(message, Pulse):
                        self._note_pulse(child, message)
                    elif isinstance(message, Stopped):
                        last = message.error
                        del live[link]
                    elif isinstance(message, logging.LogRecord):
                        log.log(message.levelno, "%s", message.msg)
                    elif message.echo:
                        echo, deadline = echo or message.error, min(deadline, monotonic() + ECHO_SECONDS)
                    else:
                        send(replies)
                        return self._cause(message.error)
                send(replies)
        if echo:
            return self._cause(echo)
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)
        assert last is not None
        return last

    def _note_pulse(self, child: int, pulse: Pulse) -> None:
        self._liveness[child].pulse = pulse
        if self._watchdog and pulse.status:
            self._watchdog.statuses[self._ranks[child]] = pulse.status

    def _note_ready(self, ready: Ready) -> None:
        self._ready = True
        for liveness in self._liveness:
            liveness.loading = False
            liveness.computes_on_host = self._jobs[0].settings.compile or "memory" in ready.platform.defaults
        if self._watchdog:
            self._watchdog.loading = False

    def _cause(self, error: Error) -> Error:
        """Only a load's error keeps its type: a running request is not at fault for a rank's end."""
        if self._closing:
            return EngineError(CLOSED)
        return EngineError(str(error)) if self._ready else error

    def _ended_unexpectedly(self, child: int) -> Error:
        process = self._processes[child]
        with suppress(subprocess.TimeoutExpired):
            process.wait(EXIT_SECONDS)
        process.kill()
        error = f"the worker process ended unexpectedly, with status {process.wait()}"
        return EngineError(f"rank {self._ranks[child]}: {error}" if self._watchdog else error)

    def _start(self, target: Callable[[], None]) -> None:
        thread = threading.Thread(target=target, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _forward(self) -> None:
        with suppress(OSError):
            for connection in self._connections:
                connection.send(self._jobs)
            while not self._closing:
                commands: list[Command] = []
                for command in self._inbox.take_all():
                    if not self._closing:
                        self._closing = isinstance(command, Close)
                        commands.append(command)
                        if self._watchdog:
                            self._watchdog.expect_command()
                self._connections[0].send(commands)
            if rank := self._ranks[0]:  # Only rank 0 takes commands.
                self._kill(EngineError(f"rank {rank}: its program was stopped"))
            elif not self._ended.wait(EXIT_SECONDS if self._ready else 0):
                self._kill(EngineError(CLOSED))

    def _watch_process(self, child: int) -> None:
        if failure := self._liveness[child].await_failure(self._ended):
            self._kill(blame(self._ranks[child], failure) if self._watchdog else failure)

    def _watch_ranks(self) -> None:
        assert self._watchdog is not None
        if stall := self._watchdog.await_stall():
            self._kill(stall)

    def _watch_others(self, launched: LaunchedRanks) -> None:
        assert self._watchdog is not None
        if cause := launched.await_cause(self._watchdog.statuses, self._ended):
            self._kill(cause)

    def _kill(self, cause: Error | None) -> None:
        self._killed_for = self._killed_for or cause
        for process in self._processes:
            process.kill()
        for connection in self._connections:  # A process that is stuck in a driver outlasts the signal.
            hang_up(connection)

    def _end(self) -> None:
        self._ended.set()
        self._inbox.put(Close())
        if self._watchdog:
            self._watchdog.close()
        self._kill(None)
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)
        for thread in self._threads:
            thread.join()
        for connection in self._connections:
            connection.close()
