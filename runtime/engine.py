"""Runs a model's stages on one device. A plain object: its host calls `step` while it is `busy`."""

import gc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from omnihal.platforms import Platform, WorkerSettings
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.runtime.errors import Asleep, as_error
from omnihal.runtime.loaded_model import Job, LoadedModel
from omnihal.runtime.lockstep import SINGLE, Lockstep
from omnihal.runtime.messages import Failure, Feed, KernelUse, Output, Request, Result, Stats
from omnihal.runtime.refinement import Progress, Refinement
from omnihal.runtime.scheduler import Scheduler
from omnihal.runtime.snapshot_ring import Lease
from omnihal.runtime.stage import Offer, Resolve
from omnihal.runtime.stages import Stages
from omnihal.runtime.step_inputs import Arrays
from omnihal.runtime.urgency import Urgency

PAUSE_SECONDS = 2.0
"""How long a live request may go unfed before it gives way to requests that wait."""
COMPILE_SECONDS = 0.002
"""How long a step with nothing to do waits for a grammar, before the host looks for commands again."""


@dataclass(frozen=True)
class _Launch:
    lease: Lease
    resolve: Resolve
    hurry: bool


@contextmanager
def open_engine(
    platform: Platform,
    job: Job,
    own_process: bool = False,
    check_open: Callable[[], None] = lambda: None,
    lockstep: Lockstep = SINGLE,
) -> Iterator["Engine"]:
    """The one place that enters the execution mode. Use the engine inside, on this thread.

    `check_open` is called all through a load or a warm-up, and raises to abandon it.
    """
    settings = job.settings
    if settings.compile and not platform.info.compiles:
        raise DeviceUnavailable(f"torch.compile has no backend for {platform.info.name}; leave compile off")
    worker = WorkerSettings(
        settings.resolve_dtype(platform.info), settings.compile, settings.threads, own_process, settings.ranks
    )
    with platform.configure_worker(lockstep.rank, worker), platform.execution_mode():
        engine = Engine(LoadedModel(platform, job, lockstep, check_open))
        try:
            yield engine
        except BaseException as error:
            lockstep.abandon(error)
            raise
        finally:
            try:
                platform.synchronize()
                engine.graphs.release()
                lockstep.disconnect()
            finally:
                vars(engine).clear()  # Its memory goes now, whoever still refers to it.


class Engine:
    def __init__(self, model: LoadedModel) -> None:
        self._model, self._lockstep = model, model.lockstep
        self.graphs, self.ready = model.graphs, model.ready
        self._scheduler = Scheduler(model.ready.limits, model.job.settings.prefix_cache)
        self._awake: Stages | None = Stages(model, self._scheduler)
        self._warm = False
        self._in_flight: deque[_Launch] = deque()
        self._half_launched: tuple[Offer, Lease] | None = None
        self._open: set[int] = set()  # Of every kind.
        self._fed_at: dict[int, float] = {}  # Of live requests.
        self._stalled = False
        self._gathered: dict[int, list[Output]] = {}  # Of requests that are not streamed.
        self._urgency = Urgency()

    @property
    def _stages(self) -> Stages:
        if self._awake is None:
            raise Asleep
        return self._awake

    @property
    def busy(self) -> bool:
        """False also while every request is paused."""
        return bool(self._open or self._in_flight or self._half_launched) and not self._stalled

    @property
    def drained(self) -> bool:
        """Any request that is left is paused, and none waits for a paused one to give way."""
        return not (self.busy or (self._open and self._stages.is_crowded))

    @property
    def rest(self) -> float | None:
        """How long the host may wait for a command before the next `step`. None is for ever."""
        return 0 if self.busy else PAUSE_SECONDS / 4 if self._open else None

    def submit(self, id: int, request: Request | Refinement) -> None:
        """A prompt must be shorter than `max_context`."""
        stages = self._stages
        self._open.add(id)
        self._stalled = False
        stages.add(id, request)
        if isinstance(request, Request) and request.live:
            self._fed_at[id] = monotonic()
        if isinstance(request, Request) and not request.streamed:
            self._gathered[id] = []

    def feed(self, feed: Feed) -> None:
        if self._fed_at.pop(feed.id, None) is None:  # It has ended.
            return
        if feed.max_outputs is None:
            self._fed_at[feed.id] = monotonic()
        self._stages.generator.feed(feed)
        self._stalled = False

    def encode(self, id: int, inputs: Arrays) -> None:
        assert self._stages.encoder is not None
        self._stages.encoder.add(id, inputs)
        self._open.add(id)
        self._stalled = False

    def cancel(self, id: int) -> None:
        if id not in self._open:
            return
        self._stalled = False
        self._open.remove(id)
        self._fed_at.pop(id, None)
        self._gathered.pop(id, None)
        self._urgency.forget(id)
        for stage in self._stages.all:
            stage.remove(id)

    def step(self) -> list[Result]:
        """Makes one launch, or resolves the oldest. With overlap, step N + 1 starts before step N is read."""
        if (stages := self._awake) is None:
            return []
        launches, generator = self._in_flight, stages.generator
        if self._half_launched:
            return self._resolve() if launches else self._continue(*self._half_launched)
        if launches and (
            len(launches) == stages.ring.depth
            or launches[-1].hurry
            or self._lockstep.follow("a landing", launches[0].lease.has_landed())
        ):
            return self._resolve()
        if self._fed_at and stages.is_crowded:
            self._set_paused_aside()
        offers = [offer for stage in stages.all for offer in stage.offers()]
        idle = not offers and not launches
        self._stalled = idle and not generator.compiling
        if offers:
            offer = self._choose(offers)
            replies = self._launch(offer)
        else:
            replies = self._resolve() if launches else []
        if generator.compiling:
            replies += self._deliver(generator.schedule_compiled(COMPILE_SECONDS if idle else 0))
        return replies

    def settle(self) -> list[Result]:
        """Resolves every launch in flight."""
        replies: list[Result] = []
        while self._in_flight or self._half_launched:
            replies += self._resolve() if self._in_flight else self.step()
        return replies

    def warm_up(self) -> None:
        """Settles every kernel and captures every graph that a request can need. Call `settle` first."""
        for run in self._stages.warm_ups():
            self._model.proceed()
            lease = self._stages.ring.next()
            try:
                run(lease)
            finally:
                lease.seal()
                lease.collect()
        self._warm = True

    def sleep(self, level: int) -> list[Result]:
        """For a drained engine. Fails the paused requests. If it raises, the engine is awake."""
        if level == 1 and self._awake:
            self._model.copy_to_host()
        elif level == 2:
            self._model.drop_host_copy()
        failures = self._deliver([Failure(id, Asleep()) for id in sorted(self._open)])
        self._leave_device()
        return failures

    def wake(self) -> None:
        """Returns as warm as the engine was. If it raises, the engine is asleep as before."""
        if self._awake:
            return
        try:
            with self._lockstep.together("the wake"):
                self._awake = Stages(self._model, self._scheduler)
                if self._warm:
                    self.warm_up()
        except Exception as error:
            failure = as_error(error)
            self._leave_device()
            raise failure from failure.__cause__
        self._model.drop_host_copy()

    def check_device(self) -> None:
        """Raises if the device is beyond use."""
        self._model.platform.synchronize()

    def stats(self) -> Stats:
        scheduler, waiting = self._scheduler, self._awake.waiting if self._awake else 0
        return Stats(
            graph_replays=self.graphs.replays,
            eager_decode_steps=self.graphs.eager_decode_steps,
            preemptions=scheduler.preemptions,
            free_pages=scheduler.pool.free,
            total_pages=scheduler.pool.total,
            cached_tokens=scheduler.cached_rows,
            fallbacks=self._model.all_fallbacks(),
            running=len(self._open) - waiting,
            waiting=waiting,
        )

    def kernels(self) -> tuple[KernelUse, ...]:
        return self._model.kernels()

    def _leave_device(self) -> None:
        self._model.leave_device()
        self._awake = None
        self._scheduler.pool.forget()
        gc.collect()
        self._model.platform.release_memory()

    def _set_paused_aside(self) -> None:
        unfed = [id for id, fed_at in self._fed_at.items() if monotonic() - fed_at >= PAUSE_SECONDS]
        for id in self._lockstep.follow("the paused requests", unfed):
            self._stages.set_aside(id)

    def _choose(self, offers: Sequence[Offer]) -> Offer:
        chosen = self._urgency.choose(offers, monotonic())
        return (
            offers[self._lockstep.follow("the next launch", offers.index(chosen))] if offers[1:] else chosen
        )

    def _launch(self, offer: Offer) -> list[Result]:
        return self._continue(offer, self._stages.ring.next())

    def _continue(self, offer: Offer, lease: Lease) -> list[Result]:
        self._half_launched = None
        try:
            launched = offer.launch(lease)
        except Exception as error:
            failure = as_error(error)
            self._lockstep.confirm_launch(offer.ids, failure)
            lease.seal()  # Its uploads may be under way. A device beyond use raises here or on landing.
            self._in_flight.append(_Launch(lease, lambda results: [], hurry=True))
            return self._deliver([Failure(id, failure) for id in offer.ids if id in self._open])
        self._lockstep.confirm_launch(offer.ids, None)
        if isinstance(launched, Offer):
            self._half_launched = launched, lease
        else:
            self._in_flight.append(_Launch(lease, launched, offer.hurry))
        return []

    def _resolve(self) -> list[Result]:
        launch = self._in_flight.popleft()
        resolved = launch.resolve(launch.lease.collect())
        self._lockstep.confirm_results(resolved)
        return self._deliver(self._stages.pass_on(resolved))

    def _deliver(self, replies: Sequence[Result]) -> list[Result]:
        now = monotonic()
        due: list[Result] = []
        for reply in replies:
            if isinstance(reply, Progress) and not reply.done:
                due.append(reply)
            elif not isinstance(reply, Output):
                due.append(reply)
                self.cancel(reply.id)
            elif reply.finish_reason:
                due.append(Output.join([*self._gathered.get(reply.id, ()), reply]))
                self.cancel(reply.id)
            elif reply.id in self._gathered:
                self._gathered[reply.id].append(reply)
            else:
                due.append(reply)
                seconds = None if reply.signal is None else len(reply.signal) / self._stages.sample_rate
                self._urgency.delivered(reply.id, now, seconds)
        return due
