"""The loop that hosts an engine, in a thread or in a child process."""

import gc
from collections.abc import Callable
from contextlib import suppress

from omnihal.platforms import open_platform
from omnihal.runtime.engine import Engine, Job, open_engine
from omnihal.runtime.errors import EngineError, as_error
from omnihal.runtime.inbox import CLOSED, Inbox
from omnihal.runtime.messages import (
    Cancel,
    Close,
    Encode,
    Failure,
    Feed,
    Inspect,
    Reply,
    Report,
    Request,
    Stopped,
    Submit,
)

Send = Callable[[Reply], None]


def work(job: Job, inbox: Inbox, send: Send, own_process: bool) -> None:
    """Sends `Ready`, serves until `Close`, and always ends by sending `Stopped`."""
    platform = None
    try:
        platform = open_platform(job.settings.device, job.settings.simulate)
        with open_engine(platform, job, own_process, inbox.check_open) as engine:
            send(engine.ready)
            _serve(engine, inbox, send)
        last = Stopped(EngineError(CLOSED))
    except BaseException as error:
        last = Stopped(as_error(error))
    if platform is not None:
        gc.collect()
        with suppress(Exception):  # The device may be what failed.
            platform.release_memory()
    send(last)


def _serve(engine: Engine, inbox: Inbox, send: Send) -> None:
    while True:
        while command := inbox.poll(engine.rest):
            match command:
                case Submit(id, request):
                    _submit(engine, id, request, send)
                case Feed():
                    engine.feed(command)
                case Encode(id, inputs):
                    engine.encode(id, inputs)
                case Cancel(id):
                    engine.cancel(id)
                case Inspect():
                    _inspect(engine, command, send)
                case Close():
                    return
        for reply in engine.step():
            send(reply)


def _submit(engine: Engine, id: int, request: Request, send: Send) -> None:
    try:
        engine.submit(id, request)
    except Exception as error:
        engine.cancel(id)
        send(Failure(id, as_error(error)))


def _inspect(engine: Engine, command: Inspect, send: Send) -> None:
    for reply in engine.settle():  # A request that has ended may still hold pages, for a step in flight.
        send(reply)
    try:
        if command.warm_up:
            engine.warm_up()
    except Exception as error:
        send(Failure(command.id, as_error(error)))
    else:
        send(Report(command.id, engine.stats(), engine.kernels() if command.kernels else ()))
