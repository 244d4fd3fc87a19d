"""The callers' side of a worker. Any thread may use it, and requests that overlap in time are batched."""

import copy
import itertools
import os
import threading
import weakref
from collections.abc import Generator
from functools import partial
from queue import SimpleQueue

from omnihal.platforms.errors import Error
from omnihal.platforms.registry import needs_own_process
from omnihal.runtime.child_process import work_in_child
from omnihal.runtime.engine import Job
from omnihal.runtime.errors import EngineError
from omnihal.runtime.inbox import Inbox
from omnihal.runtime.messages import (
    Cancel,
    Close,
    Failure,
    Inspect,
    Output,
    Ready,
    Reply,
    Report,
    Request,
    Stats,
    Stopped,
    Submit,
)
from omnihal.runtime.worker import work

_START = 0  # The id under which the worker's first message is awaited.


class _Mailboxes:
    """Takes no lock, because the garbage collector may close a stream at any point in any thread."""

    def __init__(self) -> None:
        self._boxes: dict[int, SimpleQueue[Reply]] = {}
        self._stopped: Stopped | None = None
        self._process = os.getpid()

    def open(self, id: int) -> SimpleQueue[Reply]:
        if os.getpid() != self._process:
            raise EngineError("a model does not survive a fork; load it in the process that uses it")
        box = self._boxes[id] = SimpleQueue()
        if self._stopped:
            box.put(self._stopped)
        return box

    def close(self, id: int) -> None:
        del self._boxes[id]

    def deliver(self, reply: Reply) -> None:
        if isinstance(reply, Stopped):
            self._stopped = reply
            for each in self._boxes.copy().values():
                each.put(reply)
        elif box := self._boxes.get(_START if isinstance(reply, Ready) else reply.id):
            box.put(reply)


def _receive(box: SimpleQueue[Reply]) -> Reply:
    reply = box.get()
    if isinstance(reply, Failure | Stopped):
        error: Error = copy.copy(reply.error)  # Several threads may raise it.
        raise error from reply.error.__cause__
    return reply


def _stop(inbox: Inbox, thread: threading.Thread) -> None:
    inbox.put(Close())
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join()


class Client:
    def __init__(self, job: Job) -> None:
        """Returns once the model is loaded."""
        settings = job.settings
        in_child = settings.worker == "process" or (
            settings.worker == "auto"
            and (settings.changes_process or needs_own_process(settings.device, settings.simulate))
        )
        self._inbox = Inbox()
        self._mailboxes = _Mailboxes()
        self._ids = itertools.count(_START + 1)
        box = self._mailboxes.open(_START)
        host = work_in_child if in_child else partial(work, own_process=False)
        arguments = (job, self._inbox, self._mailboxes.deliver)
        thread = threading.Thread(target=host, args=arguments, name="omnihal engine", daemon=True)
        self.close = weakref.finalize(self, _stop, self._inbox, thread)
        try:
            thread.start()
            ready = _receive(box)
        except BaseException:
            self._inbox.put(Close())
            raise
        assert isinstance(ready, Ready)
        self.ready = ready

    def stream(self, request: Request) -> Generator[Output, None, None]:
        """Submits the request at the first `next`. Closing the generator early cancels it."""
        id = next(self._ids)
        box = self._mailboxes.open(id)
        try:
            self._inbox.put(Submit(id, request))
            while True:
                output = _receive(box)
                assert isinstance(output, Output)
                yield output
                if output.finish_reason:
                    return
        finally:
            self._mailboxes.close(id)
            self._inbox.put(Cancel(id))

    def inspect(self, warm_up: bool = False) -> Stats:
        id = next(self._ids)
        box = self._mailboxes.open(id)
        try:
            self._inbox.put(Inspect(id, warm_up))
            report = _receive(box)
        finally:
            self._mailboxes.close(id)
        assert isinstance(report, Report)
        return report.stats
