"""Runs a model's stages on one device. A plain object: its host calls `step` while it is `busy`."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from omnihal.platforms import Platform, WorkerSettings
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.decoder_stage import DecoderStage
from omnihal.runtime.decoder_steps import DecoderSteps
from omnihal.runtime.errors import as_error
from omnihal.runtime.generator_stage import GeneratorStage
from omnihal.runtime.generator_steps import GeneratorSteps
from omnihal.runtime.graph_registry import GraphRegistry
from omnihal.runtime.messages import Failure, Output, Ready, Request, Stats
from omnihal.runtime.pipeline import Blueprint
from omnihal.runtime.scheduler import Scheduler
from omnihal.runtime.settings import Settings, resolve_limits
from omnihal.runtime.snapshot_ring import Lease, SnapshotRing
from omnihal.runtime.stage import Offer, Resolve
from omnihal.runtime.urgency import Urgency
from omnihal.runtime.weights import WeightLoader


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
        ops = OpTable(
            Selector(platform, self._fallbacks, fused=fused, graphs=settings.graphs, compile=settings.compile)
        )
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
        limits = resolve_limits(
            settings, job.blueprint.max_context, page_size, attention.token_bytes, platform.memory().free
        )
        self._generator = GeneratorStage(
            GeneratorSteps(pipeline.generator, ops, self.graphs, limits),
            Scheduler(limits, settings.prefix_cache),
        )
        self._stages = [stage for stage in (self._decoder, self._generator) if stage]  # Drain before filling.
        self._ring = SnapshotRing(platform, depth=2 if settings.overlap else 1)
        self._in_flight: deque[_Launch] = deque()
        self._requests: dict[int, Request] = {}
        self._gathered: dict[int, list[Output]] = {}  # Of requests that are not streamed.
        self._urgency = Urgency()
        self.ready = Ready(info, dtype, limits)

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._in_flight)

    def submit(self, id: int, request: Request) -> None:
        """The prompt must be shorter than `max_context`."""
        self._requests[id] = request
        self._generator.add(id, request)
        if request.decode and self._decoder:
            self._decoder.add(id, request.streamed)

    def cancel(self, id: int) -> None:
        self._requests.pop(id, None)
        self._gathered.pop(id, None)
        self._urgency.forget(id)
        for stage in self._stages:
            stage.remove(id)

    def step(self) -> list[Output | Failure]:
        """Makes one launch, or resolves the oldest. With overlap, step N + 1 starts before step N is read."""
        launches = self._in_flight
        if launches and (
            len(launches) == self._ring.depth or launches[-1].hurry or launches[0].lease.has_landed()
        ):
            return self._resolve()
        if offers := [offer for stage in self._stages for offer in stage.offers()]:
            return self._launch(self._urgency.choose(offers, monotonic()))
        return self._resolve() if launches else []

    def settle(self) -> list[Output | Failure]:
        """Resolves every launch in flight."""
        return [reply for _ in range(len(self._in_flight)) for reply in self._resolve()]

    def warm_up(self) -> None:
        """Settles every kernel and captures every graph that a request can need. Call `settle` first."""
        for stage in self._stages:
            for step in stage.steps.all_steps():
                self._check_open()
                lease = self._ring.next()
                try:
                    stage.steps.runner.run(lease, step, ())
                finally:
                    lease.seal()
                    lease.collect()

    def stats(self) -> Stats:
        scheduler = self._generator.scheduler
        return Stats(
            graph_replays=self.graphs.replays,
            eager_decode_steps=self._generator.steps.eager_decode_steps,
            preemptions=scheduler.preemptions,
            free_pages=scheduler.pool.free,
            total_pages=scheduler.pool.total,
            cached_tokens=scheduler.cached_rows,
            fallbacks=tuple(map(str, self._fallbacks.all())),
        )

    def _launch(self, offer: Offer) -> list[Output | Failure]:
        lease = self._ring.next()
        try:
            self._in_flight.append(_Launch(lease, offer.launch(lease), offer.hurry))
        except Exception as error:
            lease.seal()  # Its uploads may be under way. A device beyond use raises here or on landing.
            self._in_flight.append(_Launch(lease, lambda results: [], hurry=True))
            return self._deliver([Failure(id, as_error(error)) for id in offer.ids])
        return []

    def _resolve(self) -> list[Output | Failure]:
        launch = self._in_flight.popleft()
        replies: list[Output | Failure] = []
        for reply in launch.resolve(launch.lease.collect()):
            if isinstance(reply, Output) and reply.signal is None and self._requests[reply.id].decode:
                assert self._decoder is not None
                replies += self._decoder.feed(reply)
            else:
                replies.append(reply)
        return self._deliver(replies)

    def _deliver(self, replies: list[Output | Failure]) -> list[Output | Failure]:
        now = monotonic()
        due: list[Output | Failure] = []
        for reply in replies:
            if isinstance(reply, Failure):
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
