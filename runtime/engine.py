"""Runs a model's stages on one device. A plain object: its host calls `step` while it is `busy`."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from time import monotonic

from omnihal.platforms import Platform, WorkerSettings
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.selection import Selector, dtype_name
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.decoder_stage import DecoderStage
from omnihal.runtime.decoder_steps import DecoderSteps
from omnihal.runtime.encoder_stage import EncoderStage
from omnihal.runtime.errors import as_error
from omnihal.runtime.generator_stage import GeneratorStage
from omnihal.runtime.generator_steps import GeneratorSteps
from omnihal.runtime.grammars import Grammars
from omnihal.runtime.graph_registry import GraphRegistry
from omnihal.runtime.messages import Encoded, Failure, Feed, KernelUse, Output, Ready, Request, Result, Stats
from omnihal.runtime.pipeline import Blueprint
from omnihal.runtime.scheduler import Scheduler
from omnihal.runtime.settings import Settings, resolve_limits
from omnihal.runtime.snapshot_ring import Lease, SnapshotRing
from omnihal.runtime.stage import Graphed, Offer, Resolve
from omnihal.runtime.step_inputs import Arrays
from omnihal.runtime.urgency import Urgency
from omnihal.runtime.weights import WeightLoader

PAUSE_SECONDS = 2.0
"""How long a live request may go unfed before it gives way to requests that wait."""
COMPILE_SECONDS = 0.002
"""How long a step with nothing to do waits for a grammar, before the host looks for commands again."""


@dataclass(frozen=True)
class Job:
    """All that a worker needs to build an engine."""

    blueprint: Blueprint
    checkpoint: Checkpoint
    settings: Settings


@dataclass(frozen=True)
class _Launch:
    lease: Lease
    resolve: Resolve
    hurry: bool


@contextmanager
def open_engine(
    platform: Platform, job: Job, own_process: bool = False, check_open: Callable[[], None] = lambda: None
) -> Iterator["Engine"]:
    """The one place that enters the execution mode. Use the engine inside, on this thread.

    `check_open` is called all through a load or a warm-up, and raises to abandon it.
    """
    settings = job.settings
    if settings.compile and not platform.info.compiles:
        raise DeviceUnavailable(f"torch.compile has no backend for {platform.info.name}; leave compile off")
    worker = WorkerSettings(
        settings.resolve_dtype(platform.info), settings.compile, settings.threads, own_process
    )
    with platform.configure_worker(0, worker), platform.execution_mode():
        engine = Engine(platform, job, check_open)
        try:
            yield engine
        finally:
            try:
                platform.synchronize()
                engine.graphs.release()
            finally:
                vars(engine).clear()  # Its memory goes now, whoever still refers to it.


class Engine:
    def __init__(self, platform: Platform, job: Job, check_open: Callable[[], None]) -> None:
        self._check_open = check_open
        settings, info = job.settings, platform.info
        dtype = settings.resolve_dtype(info)
        self._fallbacks = Fallbacks(settings.strict)
        fused = settings.kernels == "auto"
        self._selector = Selector(
            platform, self._fallbacks, fused=fused, graphs=settings.graphs, compile=settings.compile
        )
        ops, free_at_first = OpTable(self._selector), platform.memory().free
        self.graphs = GraphRegistry(platform, ops, self._fallbacks, settings.graphs)
        loader = WeightLoader(job.checkpoint, dtype, platform.device, settings.random_weights, check_open)
        pipeline = job.blueprint.build(loader, ops, settings.max_batch)

        self._decoder, self._sample_rate = None, 1
        if pipeline.decoder:
            self._decoder = DecoderStage(DecoderSteps(pipeline.decoder, ops, self.graphs, settings.max_batch))
            self._sample_rate = pipeline.decoder.shape.sample_rate
        attention = pipeline.generator.attention
        page_size = ops.page_size(attention.spec())
        platform.release_memory()
        memory = platform.memory()
        allowance = settings.allowance(memory.total, taken=free_at_first - memory.free)
        limits = resolve_limits(
            settings, job.blueprint.max_context, page_size, attention.token_bytes, memory.free, allowance
        )
        self._generator = GeneratorStage(
            GeneratorSteps(pipeline.generator, ops, self.graphs, limits),
            Scheduler(limits, settings.prefix_cache),
            Grammars(pipeline.spellings) if pipeline.spellings else None,
        )
        self._encoder = EncoderStage(pipeline.encoder, platform.device) if pipeline.encoder else None
        stages = (self._decoder, self._generator, self._encoder)  # Drain before filling.
        self._stages = [stage for stage in stages if stage]
        self._ring = SnapshotRing(platform, depth=2 if settings.overlap else 1)
        self._in_flight: deque[_Launch] = deque()
        self._half_launched: tuple[Offer, Lease] | None = None
        self._requests: dict[int, Request] = {}
        self._encoding: set[int] = set()
        self._fed_at: dict[int, float] = {}  # Of live requests.
        self._stalled = False
        self._gathered: dict[int, list[Output]] = {}  # Of requests that are not streamed.
        self._urgency = Urgency()
        self.ready = Ready(info, dtype, limits, (limits.pages + 1) * page_size * attention.token_bytes)

    @property
    def busy(self) -> bool:
        """False also while every request is paused."""
        has_work = self._requests or self._encoding or self._in_flight or self._half_launched
        return bool(has_work) and not self._stalled

    @property
    def rest(self) -> float | None:
        """How long the host may wait for a command before the next `step`. None is for ever."""
        return 0 if self.busy else PAUSE_SECONDS / 4 if self._requests else None

    def submit(self, id: int, request: Request) -> None:
        """The prompt must be shorter than `max_context`."""
        self._requests[id], self._stalled = request, False
        self._generator.add(id, request)
        if request.live:
            self._fed_at[id] = monotonic()
        if request.decode and self._decoder:
            self._decoder.add(id, request.streamed, request.primer)

    def feed(self, feed: Feed) -> None:
        if self._fed_at.pop(feed.id, None) is None:  # It has ended.
            return
        if feed.max_outputs is None:
            self._fed_at[feed.id] = monotonic()
        self._generator.feed(feed)
        self._stalled = False

    def encode(self, id: int, inputs: Arrays) -> None:
        assert self._encoder is not None
        self._encoder.add(id, inputs)
        self._encoding.add(id)
        self._stalled = False

    def cancel(self, id: int) -> None:
        self._stalled = False
        self._requests.pop(id, None)
        self._encoding.discard(id)
        self._fed_at.pop(id, None)
        self._gathered.pop(id, None)
        self._urgency.forget(id)
        for stage in self._stages:
            stage.remove(id)

    def step(self) -> list[Result]:
        """Makes one launch, or resolves the oldest. With overlap, step N + 1 starts before step N is read."""
        launches, generator = self._in_flight, self._generator
        if self._half_launched:
            return self._resolve() if launches else self._continue(*self._half_launched)
        if launches and (
            len(launches) == self._ring.depth or launches[-1].hurry or launches[0].lease.has_landed()
        ):
            return self._resolve()
        if self._fed_at:
            self._set_paused_aside()
        offers = [offer for stage in self._stages for offer in stage.offers()]
        idle = not offers and not launches
        self._stalled = idle and not generator.compiling
        if offers:
            replies = self._launch(self._urgency.choose(offers, monotonic()))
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
        generator = self._generator
        graphed: list[Graphed] = [stage.steps for stage in (self._decoder, generator) if stage]
        graphed.append(generator.steps.readings)
        if generator.grammars:
            graphed.append(generator.steps.masked)
            generator.grammars.warm_up()
        runs: list[Callable[[Lease], object]] = [
            partial(steps.runner.run, step=step, items=()) for steps in graphed for step in steps.all_steps()
        ]
        for run in [*runs, self._encoder.warm_up] if self._encoder else runs:
            self._check_open()
            lease = self._ring.next()
            try:
                run(lease)
            finally:
                lease.seal()
                lease.collect()

    def stats(self) -> Stats:
        scheduler = self._generator.scheduler
        waiting = len(scheduler.waiting) + len(self._generator.compiling)
        return Stats(
            graph_replays=self.graphs.replays,
            eager_decode_steps=self._generator.steps.eager_decode_steps,
            preemptions=scheduler.preemptions,
            free_pages=scheduler.pool.free,
            total_pages=scheduler.pool.total,
            cached_tokens=scheduler.cached_rows,
            fallbacks=tuple(map(str, self._fallbacks.all())),
            running=len(self._requests) - waiting,
            waiting=waiting,
        )

    def kernels(self) -> tuple[KernelUse, ...]:
        uses = Counter(
            (choice.op.name, dtype_name(choice.spec.dtype), choice.provider, "; ".join(choice.passed_over))
            for choice in self._selector.choices.values()
        )
        return tuple(KernelUse(*use, shapes) for use, shapes in sorted(uses.items()))

    def _set_paused_aside(self) -> None:
        if not (self._generator.scheduler.next_waiting or (self._decoder and self._decoder.is_crowded)):
            return
        for id, fed_at in self._fed_at.items():
            if monotonic() - fed_at >= PAUSE_SECONDS and self._generator.set_aside(id) and self._decoder:
                self._decoder.set_aside(id)

    def _launch(self, offer: Offer) -> list[Result]:
        return self._continue(offer, self._ring.next())

    def _continue(self, offer: Offer, lease: Lease) -> list[Result]:
        self._half_launched = None
        try:
            launched = offer.launch(lease)
        except Exception as error:
            lease.seal()  # Its uploads may be under way. A device beyond use raises here or on landing.
            self._in_flight.append(_Launch(lease, lambda results: [], hurry=True))
            running = (id for id in offer.ids if id in self._requests or id in self._encoding)
            return self._deliver([Failure(id, as_error(error)) for id in running])
        if isinstance(launched, Offer):
            self._half_launched = launched, lease
        else:
            self._in_flight.append(_Launch(lease, launched, offer.hurry))
        return []

    def _resolve(self) -> list[Result]:
        launch = self._in_flight.popleft()
        replies: list[Result] = []
        for reply in launch.resolve(launch.lease.collect()):
            if isinstance(reply, Output) and reply.signal is None and self._requests[reply.id].decode:
                assert self._decoder is not None
                replies += self._decoder.feed(reply)
            else:
                replies.append(reply)
        return self._deliver(replies)

    def _deliver(self, replies: Sequence[Result]) -> list[Result]:
        now = monotonic()
        due: list[Result] = []
        for reply in replies:
            if isinstance(reply, Failure | Encoded):
                due.append(reply)
                self.cancel(reply.id)
            elif reply.finish_reason:
                due.append(Output.join([*self._gathered.get(reply.id, ()), reply]))
                self.cancel(reply.id)
            elif self._requests[reply.id].streamed:
                due.append(reply)
                seconds = None if reply.signal is None else len(reply.signal) / self._sample_rate
                self._urgency.delivered(reply.id, now, seconds)
            else:
                self._gathered.setdefault(reply.id, []).append(reply)
        return due
