"""The loop that hosts an engine, in a thread or in a child process."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from omnihal.platforms import open_platform
from omnihal.runtime.engine import Engine, open_engine
from omnihal.runtime.errors import Asleep, EngineError, as_error
from omnihal.runtime.inbox import CLOSED, Inbox
from omnihal.runtime.loaded_model import Job
from omnihal.runtime.lockstep import SINGLE, Lockstep
from omnihal.runtime.messages import (
    Cancel,
    Close,
    Encode,
    Failure,
    Feed,
    Inspect,
    Reply,
    Report,
    Sleep,
    Stopped,
    Submit,
    Wake,
)

Send = Callable[[Reply], None]


def work(job: Job, inbox: Inbox, send: Send, own_process: bool, lockstep: Lockstep = SINGLE) -> None:
    """Sends `Ready`, serves until `Close`, and always ends by sending `Stopped`."""
    platform, settings = None, job.settings
    try:
        platform = open_platform(settings.device, settings.simulate, rank=lockstep.rank, ranks=settings.ranks)
        with open_engine(platform, job, own_process, inbox.check_open, lockstep) as engine:
            lockstep.share("the end of the load", None)
            send(engine.ready)
            _Worker(engine, send, lockstep).serve(inbox)
        last = Stopped(EngineError(CLOSED))
    except BaseException as error:
        lockstep.abandon(error)
        last = Stopped(as_error(error))
    if platform is not None:
        gc.collect()
        with suppress(Exception):  # The device may be what failed.
            platform.release_memory()
    send(last)


class _Worker:
    def __init__(self, engine: Engine, send: Send, lockstep: Lockstep) -> None:
        self._engine, self._send, self._lockstep = engine, send, lockstep
        self._sleeps: list[Sleep] = []  # They wait for the accepted requests, and no more are accepted.

    def serve(self, inbox: Inbox) -> None:
        engine = self._engine
        while True:
            while command := self._lockstep.next_command(inbox, 0 if self._may_sleep else engine.rest):
                if isinstance(command, Close):
                    return
                self._obey(command)
            self._send_all(engine.step())
            while self._may_sleep:
                self._sleep(self._sleeps.pop(0))

    @property
    def _may_sleep(self) -> bool:
        return bool(self._sleeps) and self._engine.drained

    def _obey(self, command: Submit | Feed | Encode | Cancel | Inspect | Sleep | Wake) -> None:
        engine = self._engine
        match command:
            case Submit(id) | Encode(id) if self._sleeps:
                self._send(Failure(id, Asleep()))
            case Submit(id, request):
                with self._failing_alone(id):
                    engine.submit(id, request)
            case Encode(id, inputs):
                with self._failing_alone(id):
                    engine.encode(id, inputs)
            case Feed():
                engine.feed(command)
            case Cancel(id):
                engine.cancel(id)
            case Inspect(id, warm_up, kernels):
                self._send_all(engine.settle())  # An ended request may hold pages, for a step in flight.
                with self._failing_alone(id):
                    if warm_up:
                        engine.warm_up()
                    self._report(id, kernels)
            case Sleep():
                self._sleeps.append(command)
            case Wake(id):
                self._sleeps.clear()  # Their callers were interrupted, or this would not have been sent.
                with self._failing_alone(id):
                    engine.wake()
                    self._report(id)

    def _sleep(self, command: Sleep) -> None:
        with self._failing_alone(command.id):
            self._send_all(self._engine.sleep(command.level))
            self._report(command.id)

    @contextmanager
    def _failing_alone(self, id: int) -> Iterator[None]:
        try:
            with self._lockstep.together("a command"):
                yield
        except Exception as error:
            failure = as_error(error)
            if isinstance(failure, EngineError):
                self._engine.check_device()  # A lost one stops the worker, which a server then replaces.
            self._engine.cancel(id)
            self._send(Failure(id, failure))

    def _report(self, id: int, kernels: bool = False) -> None:
        self._send(Report(id, self._engine.stats(), self._engine.kernels() if kernels else ()))

    def _send_all(self, replies: Sequence[Reply]) -> None:
        for reply in replies:
            self._send(reply)
