"""A worker in a process of its own. This module is both the parent's side and the child's program.

Messages are pickled over a socket pair that only the two processes hold. Each side sees the other's end,
however sudden, as the end of that socket.
"""

import logging
import os
import subprocess
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from omnihal.platforms.errors import describe
from omnihal.runtime.child_link import connect_to_parent, start_child
from omnihal.runtime.errors import EngineError
from omnihal.runtime.inbox import Inbox
from omnihal.runtime.loaded_model import Job
from omnihal.runtime.messages import Close, Command, Stopped
from omnihal.runtime.worker import Send, work

log = logging.getLogger("omnihal")

EXIT_SECONDS = 10


def work_in_child(job: Job, inbox: Inbox, send: Send) -> None:
    """As `worker.work`, with the engine in a child."""
    try:
        # It prints to standard error, since the parent's standard output may be carrying its results.
        program = ["-m", "omnihal.runtime.child_process"]
        child, connection = start_child(program, job.settings.device, job.settings.simulate, output=2)
    except Exception as error:
        send(Stopped(EngineError(f"the worker process does not start: {describe(error)}")))
        return
    sender = threading.Thread(target=_forward, args=(job, inbox, connection), daemon=True)
    sender.start()
    last = None
    with suppress(Exception):  # Whatever breaks the connection, the callers must hear of it.
        while last is None:
            message = connection.recv()
            if isinstance(message, Stopped):
                last = message
            elif isinstance(message, logging.LogRecord):
                log.log(message.levelno, "%s", message.msg)
            else:
                send(message)
    inbox.put(Close())
    try:
        child.wait(EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
    status = child.wait()
    sender.join()
    connection.close()
    send(last or Stopped(EngineError(f"the worker process ended unexpectedly, with status {status}")))


def _forward(job: Job, inbox: Inbox, connection: Connection) -> None:
    message: Job | Command = job
    with suppress(OSError):
        connection.send(message)
        while not isinstance(message, Close):
            message = inbox.get()
            connection.send(message)


class _Parent(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._sending = connection, threading.Lock()

    def send(self, message: object) -> None:
        with self._sending, suppress(OSError):  # `listen` sees that the parent has gone.
            self._connection.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(logging.makeLogRecord({"levelno": record.levelno, "msg": record.getMessage()}))

    def listen(self, inbox: Inbox) -> None:
        with suppress(EOFError, OSError):
            while True:
                inbox.put(self._connection.recv())
        os._exit(1)  # At once, even in mid-load: the device's memory must not outlive the parent.


def _main() -> None:
    connection = connect_to_parent()
    job = connection.recv()
    parent = _Parent(connection)
    log.addHandler(parent)
    log.propagate = False
    inbox = Inbox()
    threading.Thread(target=parent.listen, args=(inbox,), daemon=True).start()
    work(job, inbox, parent.send, own_process=True)


if __name__ == "__main__":
    _main()
