"""The callers' side of a worker. Any thread may use it, and requests that overlap in time are batched."""

import itertools
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import cast

from omnihal.platforms.collectives import check_collectives
from omnihal.platforms.errors import Error
from omnihal.platforms.registry import needs_own_process
from omnihal.runtime import checks
from omnihal.runtime.diffusion_request import DiffusionRequest, Progress
from omnihal.runtime.engine.loaded_model import Job
from omnihal.runtime.errors import Asleep
from omnihal.runtime.execution.step_inputs import Arrays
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
    Shrink,
    Sleep,
    Stats,
    Submit,
    Wake,
)
from omnihal.runtime.worker.caller import Caller, ThreadCaller
from omnihal.runtime.worker.children import work_in_children
from omnihal.runtime.worker.commands import work
from omnihal.runtime.worker.inbox import Inbox
from omnihal.runtime.worker.request_handle import START, Mailboxes, RequestHandle


def _stop(inbox: Inbox, thread: threading.Thread) -> None:
    inbox.put(Close())
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join()


class Link:
    """Starts a worker for one or more models, and returns once they are loaded."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        settings = jobs[0].settings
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
        self.inbox, self.mailboxes = Inbox(), Mailboxes()
        start = RequestHandle(START, None, self.inbox, self.mailboxes, ThreadCaller())
        host = work_in_children if in_child else partial(work, own_process=False)
        arguments = (jobs, self.inbox, self.mailboxes.deliver)
        thread = threading.Thread(target=host, args=arguments, name="omnihal engine", daemon=True)
        self.close = weakref.finalize(self, _stop, self.inbox, thread)
        try:
            thread.start()
            self.ready = [cast(Ready, start.receive()) for _ in jobs]
        except BaseException:
            self.inbox.put(Close())
            raise


class Client:
    """One model's. Closing it ends the worker, with any other models there."""

    def __init__(self, link: Link, model: int = 0) -> None:
        self._link, self._inbox, self._mailboxes = link, link.inbox, link.mailboxes
        self.ready, self.close, models = link.ready[model], link.close, len(link.ready)
        self._ids = itertools.count((START + 1) * models + model, models)  # The worker routes by them.
        self._changing_state = threading.Lock()
        self.asleep = False
        """From the call of `sleep` until `wake` has returned."""

    @property
    def stopped(self) -> Error | None:
        """Why the worker has ended, as soon as it has."""
        return self._mailboxes.stopped.error if self._mailboxes.stopped else None

    def check_awake(self) -> None:
        if self.asleep and not self.stopped:
            raise Asleep

    def submit(self, request: Request | DiffusionRequest, caller: Caller | None = None) -> RequestHandle:
        """With no `caller`, reading the handle blocks."""
        self.check_awake()
        return self._send(lambda id: Submit(id, request), caller or ThreadCaller())

    def watch(self, caller: Caller) -> RequestHandle:
        """A handle that hears only of the worker's end."""
        return self._send(lambda id: None, caller)

    def stream(self, request: Request) -> Generator[Output, None, None]:
        """Submits the request at the first `next`. Closing the generator early cancels it."""
        with closing(self.submit(request)) as handle:
            yield from handle.outputs()

    def denoise(self, request: DiffusionRequest) -> Generator[Progress, None, None]:
        """As `stream`."""
        with closing(self.submit(request)) as handle:
            while True:
                progress = handle.receive()
                assert isinstance(progress, Progress)
                yield progress
                if progress.done:
                    return

    async def encode(self, inputs: Arrays, caller: Caller) -> Arrays:
        self.check_awake()
        with closing(self._send(lambda id: Encode(id, inputs), caller)) as handle:
            encoded = await handle.next()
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

    def shrink_pool(self) -> None:
        """Cuts a KV pool of the default size to one context."""
        self._report(Shrink)
        self.ready = replace(self.ready, may_shrink=False)

    def _report(self, command: Callable[[int], Command]) -> Report:
        with closing(self._send(command, ThreadCaller())) as handle:
            report = handle.receive()
        assert isinstance(report, Report)
        return report

    def _send(self, command: Callable[[int], Command | None], caller: Caller) -> RequestHandle:
        id = next(self._ids)
        return RequestHandle(id, command(id), self._inbox, self._mailboxes, caller)
