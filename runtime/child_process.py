"""The program of a worker's process, or of one rank's. `children.py` is the parent's side."""

import gc
import logging
import os
import shutil
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from omnihal.runtime.child_link import Seat, connect_to_parent
from omnihal.runtime.inbox import Inbox
from omnihal.runtime.lockstep import SINGLE
from omnihal.runtime.messages import Fault, Reply, Stopped
from omnihal.runtime.peers import Peers
from omnihal.runtime.worker import work

log = logging.getLogger("omnihal")


class _Parent(logging.Handler):
    """It hears only of rank 0's replies and logs, and of every rank's end."""

    def __init__(self, connection: Connection, seat: Seat) -> None:
        super().__init__()
        self._connection, self._seat, self._sending = connection, seat, threading.Lock()

    def send(self, message: Reply | Fault | logging.LogRecord) -> None:
        if self._seat.rank == 0 or isinstance(message, Stopped | Fault):
            with self._sending, suppress(OSError):  # `listen` sees that the parent has gone.
                self._connection.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(logging.makeLogRecord({"levelno": record.levelno, "msg": record.getMessage()}))

    def receive(self) -> Any:
        with suppress(EOFError, OSError):
            return self._connection.recv()
        if self._seat.folder:
            shutil.rmtree(self._seat.folder, ignore_errors=True)
        os._exit(1)  # At once, even in mid-load: the device's memory must not outlive the parent.

    def listen(self, inbox: Inbox) -> None:
        while True:
            inbox.put(self.receive())

    def stop(self, fault: Fault) -> NoReturn:
        """The parent kills every rank. Until then this one holds its sockets, so that no peer echoes it."""
        self.send(fault)
        while True:
            signal.pause()


def serve(connection: Connection) -> None:
    seat, links = Seat.take(connection)
    parent, inbox = _Parent(connection, seat), Inbox()
    job = parent.receive()
    log.addHandler(parent)
    log.propagate = False
    threading.Thread(target=parent.listen, args=(inbox,), daemon=True).start()
    try:
        lockstep = Peers(seat.rank, job.settings, seat.folder, links, parent.stop) if seat.folder else SINGLE
    except FileNotFoundError:  # The parent has gone already, and its folder has been removed.
        return
    gc.freeze()  # A full collection of what the imports made would hold up every stream.
    work(job, inbox, parent.send, own_process=True, lockstep=lockstep)


if __name__ == "__main__":
    serve(connect_to_parent())
