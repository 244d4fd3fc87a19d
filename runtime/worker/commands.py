"""The loop that hosts the engines, in a thread or in a child process."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from omnihal.platforms import open_platform
from omnihal.runtime.distributed.lockstep import SINGLE, Lockstep
from omnihal.runtime.engine.engine import Engine, open_engines
from omnihal.runtime.engine.loaded_model import Job
from omnihal.runtime.engine.turns import Turns
from omnihal.runtime.errors import Asleep, EngineError, as_error
from omnihal.runtime.messages import (
    Cancel,
    Close,
    Encode,
    Failure,
    Feed,
    Inspect,
    Reply,
    Report,
    Shrink,
    Sleep,
    Stopped,
    Submit,
    Wake,
)
from omnihal.runtime.worker.inbox import CLOSED, Inbox

Send = Callable[[Sequence[Reply]], None]
"""Sends one message, such as all that a step made."""


def work(
    jobs: Sequence[Job], inbox: Inbox, send: Send, own_process: bool, lockstep: Lockstep = SINGLE
) -> None:
    """Sends each model's `Ready`, serves until `Close`, and always ends by sending `Stopped`."""
    platform, settings = None, jobs[0].settings
    try:
        platform = open_platform(
            settings.device, settings.simulate, rank=lockstep.local_rank, ranks=lockstep.local_ranks
        )
        with open_engines(platform, jobs, own_process, inbox.check_open, lockstep) as engines:
            lockstep.share("the end of the load", None)
            send([engine.ready for engine in engines])
            _Worker(engines, send, lockstep).serve(inbox)
        last = Stopped(EngineError(CLOSED))
    except BaseException as error:
        lockstep.abandon(error)
        last = Stopped(as_error(error))
    if platform is not None:
        gc.collect()
        with suppress(Exception):  # The device may be what failed.
            platform.release_memory()
    send([last])


class _Worker:
    """A command's id, modulo the number of engines, says which it is for."""

    def __init__(self, engines: Sequence[Engine], send: Send, lockstep: Lockstep) -> None:
        self._engines, self._send, self._lockstep = engines, send, lockstep
        self._turns = Turns(len(engines))
        self._sleeps: list[Sleep] = []  # They wait for the accepted requests, and no more are accepted.

    def serve(self, inbox: Inbox) -> None:
        while True:
            while command := self._lockstep.next_command(inbox.poll, 0 if self._may_sleep else self._rest):
                if isinstance(command, Close):
                    return
                self._obey(command)
            self._send_all(self._step())
            while self._may_sleep:
                self._sleep(self._sleeps.pop(0))

    @property
    def _may_sleep(self) -> bool:
        return bool(self._sleeps) and all(engine.drained for engine in self._engines)

    @property
    def _rest(self) -> float | None:
        return min((rest for engine in self._engines if (rest := engine.rest) is not None), default=None)

    def _step(self) -> Sequence[Reply]:
        if len(self._engines) == 1:
            return self._engines[0].step()
        return self._turns.step(
            {i: engine.loop for i, engine in enumerate(self._engines) if not engine.asleep}
        )

    def _engine(self, id: int) -> Engine:
        return self._engines[id % len(self._engines)]

    def _obey(self, command: Submit | Feed | Encode | Cancel | Inspect | Sleep | Wake | Shrink) -> None:
        engine = self._engine(command.id)
        match command:
            case Submit(id) | Encode(id) if self._sleeps:
                self._send([Failure(id, Asleep())])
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
            case Shrink(id):  # A failure stops the worker, which would be left with no pool.
                self._send_all(engine.settle())
                engine.shrink_pool()
                self._report(id)
            case Sleep():
                self._sleeps.append(command)
            case Wake(id):
                self._sleeps.clear()  # A wake overtakes only a sleep whose caller was interrupted.
                with self._failing_alone(id):
                    engine.wake()
                    self._report(id)

    def _sleep(self, command: Sleep) -> None:
        with self._failing_alone(command.id):
            self._send_all(self._engine(command.id).sleep(command.level))
            self._report(command.id)

    @contextmanager
    def _failing_alone(self, id: int) -> Iterator[None]:
        try:
            with self._lockstep.together("a command"):
                yield
        except Exception as error:
            failure = as_error(error)
            if isinstance(failure, EngineError):
                self._engine(id).check_device()  # A lost device stops the worker, which a server replaces.
            self._engine(id).cancel(id)
            self._send([Failure(id, failure)])

    def _report(self, id: int, kernels: bool = False) -> None:
        engine = self._engine(id)
        self._send([Report(id, engine.stats(), engine.kernels() if kernels else ())])

    def _send_all(self, replies: Sequence[Reply]) -> None:
        if replies:
            self._send(replies)
