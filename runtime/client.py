"""The callers' side of a worker. Any thread may use it, and requests that overlap in time are batched."""

import itertools
import threading
import weakref
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial

from omnihal.platforms.collectives import check_collectives
from omnihal.platforms.errors import Error
from omnihal.platforms.registry import needs_own_process
from omnihal.runtime import checks
from omnihal.runtime.cancellation import Cancellation
from omnihal.runtime.children import work_in_children
from omnihal.runtime.errors import Asleep
from omnihal.runtime.inbox import Inbox
from omnihal.runtime.loaded_model import Job
from omnihal.runtime.messages import (
    Close,
    Command,
    Encode,
    Encoded,
    Inspect,
    KernelUse,
    Output,
    Ready,
    Report,
    Request,
    Sleep,
    Stats,
    Submit,
    Wake,
)
from omnihal.runtime.refinement import Progress, Refinement
from omnihal.runtime.step_inputs import Arrays
from omnihal.runtime.ticket import START, Mailboxes, Ticket, receive
from omnihal.runtime.worker import work


def _stop(inbox: Inbox, thread: threading.Thread) -> None:
    inbox.put(Close())
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join()


class Client:
    def __init__(self, job: Job) -> None:
        """Returns once the model is loaded."""
        settings = job.settings
        if settings.ranks > 1:
            check_collectives()
        in_child = (
            settings.ranks > 1
            or settings.worker == "process"
            or (
                settings.worker == "auto"
                and (settings.changes_process or needs_own_process(settings.device, settings.simulate))
            )
        )
        self._inbox = Inbox()
        self._mailboxes = Mailboxes()
        self._ids = itertools.count(START + 1)
        self._changing_state = threading.Lock()
        self.asleep = False
        """From the call of `sleep` until `wake` has returned."""
        box = self._mailboxes.open(START)
        host = work_in_children if in_child else partial(work, own_process=False)
        arguments = (job, self._inbox, self._mailboxes.deliver)
        thread = threading.Thread(target=host, args=arguments, name="omnihal engine", daemon=True)
        self.close = weakref.finalize(self, _stop, self._inbox, thread)
        try:
            thread.start()
            ready = receive(box)
        except BaseException:
            self._inbox.put(Close())
            raise
        assert isinstance(ready, Ready)
        self.ready = ready

    @property
    def stopped(self) -> Error | None:
        """Why the worker has ended, as soon as it has."""
        return self._mailboxes.stopped.error if self._mailboxes.stopped else None

    def check_awake(self) -> None:
        if self.asleep and not self.stopped:
            raise Asleep

    def submit(self, request: Request | Refinement, cancellation: Cancellation | None = None) -> Ticket:
        self.check_awake()
        return self._send(lambda id: Submit(id, request), cancellation)

    def stream(
        self, request: Request, cancellation: Cancellation | None = None
    ) -> Generator[Output, None, None]:
        """Submits the request at the first `next`. Closing the generator early cancels it."""
        with closing(self.submit(request, cancellation)) as ticket:
            yield from ticket.outputs()

    def refine(
        self, request: Refinement, cancellation: Cancellation | None = None
    ) -> Generator[Progress, None, None]:
        """As `stream`."""
        with closing(self.submit(request, cancellation)) as ticket:
            while True:
                progress = ticket.receive()
                assert isinstance(progress, Progress)
                yield progress
                if progress.done:
                    return

    def encode(self, inputs: Arrays, cancellation: Cancellation | None = None) -> Arrays:
        self.check_awake()
        with closing(self._send(lambda id: Encode(id, inputs), cancellation)) as ticket:
            encoded = ticket.receive()
        assert isinstance(encoded, Encoded)
        return encoded.outputs

    def inspect(self, warm_up: bool = False) -> Stats:
        return self._report(partial(Inspect, warm_up=warm_up)).stats

    def kernels(self) -> tuple[KernelUse, ...]:
        """Those that the engine has chosen so far."""
        return self._report(partial(Inspect, kernels=True)).kernels

    def sleep(self, level: int) -> None:
        """Waits for the accepted requests, but fails those that await live text."""
        level = checks.integer("level", level, 1, 2)
        with self._changing_state:
            before, self.asleep = self.asleep, True
            try:
                self._report(partial(Sleep, level=level))
            except Error:
                self.asleep = before
                raise

    def wake(self) -> None:
        with self._changing_state:
            self._report(Wake)
            self.asleep = False

    def _report(self, command: Callable[[int], Command]) -> Report:
        with closing(self._send(command, None)) as ticket:
            report = ticket.receive()
        assert isinstance(report, Report)
        return report

    def _send(self, command: Callable[[int], Command], cancellation: Cancellation | None) -> Ticket:
        id = next(self._ids)
        return Ticket(id, command(id), self._inbox, self._mailboxes, cancellation or Cancellation())
