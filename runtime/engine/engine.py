"""A model's engine on one device: its loop while it is awake, and its warm-up, sleep and wake."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from omnihal.platforms import Platform, WorkerSettings
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.runtime.diffusion_request import DiffusionRequest
from omnihal.runtime.distributed.lockstep import SINGLE, Lockstep
from omnihal.runtime.engine.loaded_model import Job, LoadedModel, load_models
from omnihal.runtime.engine.loop import Loop
from omnihal.runtime.engine.stages import Stages
from omnihal.runtime.errors import Asleep, as_error
from omnihal.runtime.execution.step import WarmUp
from omnihal.runtime.execution.step_inputs import Arrays
from omnihal.runtime.messages import Failure, Feed, KernelUse, Ready, Request, Result, Stats
from omnihal.runtime.stages.autoregressive.scheduler import Scheduler

PAUSED_REST = 0.5
"""Seconds between the steps that look whether a paused request should give way."""


@contextmanager
def open_engine(
    platform: Platform,
    job: Job,
    own_process: bool = False,
    check_open: Callable[[], None] = lambda: None,
    lockstep: Lockstep = SINGLE,
) -> Iterator["Engine"]:
    """As `open_engines`, for one model."""
    with open_engines(platform, [job], own_process, check_open, lockstep) as (engine,):
        yield engine


@contextmanager
def open_engines(
    platform: Platform,
    jobs: Sequence[Job],
    own_process: bool,
    check_open: Callable[[], None],
    lockstep: Lockstep,
) -> Iterator[list["Engine"]]:
    """The one place that enters the execution mode. Use the engines inside, on this thread.

    `check_open` is called all through a load or a warm-up, and raises to abandon it.
    """
    settings = jobs[0].settings
    if settings.compile and not platform.info.compiles:
        raise DeviceUnavailable(f"torch.compile has no backend for {platform.info.name}; leave compile off")
    worker = WorkerSettings(
        jobs[0].dtype_on(platform.info), settings.compile, settings.threads, own_process, lockstep.local_ranks
    )
    with platform.configure_worker(lockstep.local_rank, worker), platform.execution_mode():
        engines = [Engine(model) for model in load_models(platform, jobs, lockstep, check_open)]
        try:
            yield engines
        except BaseException as error:
            lockstep.abandon(error)
            raise
        finally:
            try:
                platform.synchronize()
                for engine in engines:
                    engine.graphs.release()
                lockstep.disconnect()
            finally:
                for engine in engines:
                    vars(engine).clear()  # Its memory goes now, whoever still refers to it.


class Engine:
    """A plain object: its host calls `step` while it is `busy`."""

    def __init__(self, model: LoadedModel) -> None:
        self.model, self.graphs, self._lockstep = model, model.graphs, model.lockstep
        self._scheduler = Scheduler(model.ready.limits)
        self._awake: Loop | None = Loop(Stages(model, self._scheduler), model.lockstep)
        self._warm = False

    @property
    def ready(self) -> Ready:
        return self.model.ready

    @property
    def asleep(self) -> bool:
        return self._awake is None

    @property
    def loop(self) -> Loop:
        if self._awake is None:
            raise Asleep
        return self._awake

    @property
    def busy(self) -> bool:
        """False also while every request is paused."""
        loop = self._awake
        return loop is not None and bool(loop.requests or loop.in_flight) and not loop.stalled

    @property
    def drained(self) -> bool:
        """Any request that is left is paused, and none waits for a paused one to give way."""
        return not (self.busy or (self._awake and self._awake.stages.is_crowded))

    @property
    def rest(self) -> float | None:
        """How long the host may wait for a command before the next `step`. None is for ever."""
        return 0 if self.busy else PAUSED_REST if self._awake and self._awake.requests else None

    def submit(self, id: int, request: Request | DiffusionRequest) -> None:
        """A prompt must be shorter than `max_context`."""
        self.loop.stalled = False
        self.loop.requests.submit(id, request)

    def encode(self, id: int, inputs: Arrays) -> None:
        self.loop.stalled = False
        self.loop.requests.encode(id, inputs)

    def feed(self, feed: Feed) -> None:
        if self._awake:
            self._awake.stalled = False
            self._awake.requests.feed(feed)

    def cancel(self, id: int) -> None:
        if self._awake:
            self._awake.stalled = False
            self._awake.requests.end(id)

    def step(self) -> list[Result]:
        return self._awake.step() if self._awake else []

    def settle(self) -> list[Result]:
        """Collects every batch in flight."""
        return self._awake.settle() if self._awake else []

    def warm_up(self) -> None:
        """Settles every kernel and captures every graph that a request can need. Call `settle` first."""
        stages = self.loop.stages
        with self.model.ops.compiling_together() as uncompiled:
            for warm_up in stages.warm_ups() if uncompiled is not None else ():
                self._run(warm_up)
                if not uncompiled:  # The first step's kernels are on disk, and so the others' probably are.
                    break
        for warm_up in stages.warm_ups():
            self._run(warm_up)
        self._warm = True

    def sleep(self, level: int) -> list[Result]:
        """For a drained engine. Fails the paused requests. If it raises, the engine is awake."""
        if level == 1 and self._awake:
            self.model.copy_to_host()
        elif level == 2:
            self.model.drop_host_copy(keep_memory=False)
        failures = (
            self.loop.requests.deliver([Failure(id, Asleep()) for id in self.loop.requests])
            if self._awake
            else []
        )
        self._leave_device()
        return failures

    def wake(self) -> None:
        """Returns as warm as the engine was. If it raises, the engine is asleep as before."""
        if self._awake:
            return
        try:
            with self._lockstep.together("the wake"):
                self._awake = Loop(Stages(self.model, self._scheduler), self._lockstep)
                if self._warm:
                    self.warm_up()
        except Exception as error:
            failure = as_error(error)
            self._leave_device()
            raise failure from failure.__cause__
        self.model.drop_host_copy(keep_memory=True)

    def shrink_pool(self) -> None:
        """Gives up what a default KV pool holds beyond one context. Call `settle` first.

        The running sequences are preempted, and go on in the smaller pool.
        """
        if not self.model.shrink_pool():
            return
        self._scheduler.resize(self.ready.limits)
        if self._awake:
            self.model.release_graphs()
            self._awake.stages.replace_pool(self._release_memory)
            if self._warm:
                self.warm_up()

    def check_device(self) -> None:
        """Raises if the device is beyond use."""
        self.model.platform.synchronize()

    def stats(self) -> Stats:
        scheduler, loop = self._scheduler, self._awake
        requests, waiting = (len(loop.requests), loop.stages.waiting) if loop else (0, 0)
        return Stats(
            graph_replays=self.graphs.replays,
            eager_decode_steps=self.graphs.eager_decode_steps,
            preemptions=scheduler.preemptions,
            free_pages=scheduler.pool.free,
            total_pages=scheduler.pool.total,
            cached_tokens=scheduler.cached_tokens,
            fallbacks=self.model.all_fallbacks(),
            running=requests - waiting,
            waiting=waiting,
            prompt_tokens=scheduler.counts.prompt,
            generated_tokens=scheduler.counts.generated,
            inter_token_seconds=scheduler.counts.inter_token_seconds,
            drafted_tokens=scheduler.counts.drafted,
            accepted_tokens=scheduler.counts.accepted,
            restored_tokens=scheduler.restored_tokens,
        )

    def kernels(self) -> tuple[KernelUse, ...]:
        return self.model.kernels()

    def _run(self, warm_up: WarmUp) -> None:
        self.model.proceed()
        staging = self.loop.stages.ring.next()
        try:
            warm_up(staging)
        finally:
            staging.seal()
            staging.collect()

    def _leave_device(self) -> None:
        self.model.leave_device()
        self._awake = None
        self._scheduler.forget_pages()
        self._release_memory()

    def _release_memory(self) -> None:
        gc.collect()
        self.model.platform.release_memory()
