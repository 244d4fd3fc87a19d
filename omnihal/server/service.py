"""The model behind the routes, and the one way to run work on it.

    @router.post("/v1/audio/speech")
    @body_limit(32 * MIB)
    async def speech(body: SpeechBody, request: Request, service: Served) -> Response:
        service.check_model(body.model, aliases=OPENAI_MODELS)
        speaker = service.speaker

        def work(run: Run) -> Iterator[bytes]:                  # On a thread of its own.
            with closing(speaker.stream(body.input, options, True, run.cancellation)) as chunks:
                for chunk in chunks:
                    run.output(len(chunk.audio) / chunk.sample_rate)
                    yield encoder.add(chunk.audio)

        job = service.start(work)                               # Or 429, or 503.
        await job.started(request)                              # Or the work's error, as a status.
        return JobResponse(job, "audio/wav")

A whole reply is `await job.collect(request)`, or `await service.call(request, function)`. A WebSocket handler
takes `Served` too, and reads `with service.start(work) as job: async for item in job: ...`, catching
`ApiError`. Routes are `async def`, and block on nothing.
"""

from __future__ import annotations

import reprlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from fastapi import Depends
from starlette.requests import HTTPConnection, Request

from omnihal.image.painter import Painter
from omnihal.models.families import as_painter
from omnihal.models.qwen3_tts import SpeechFrontEnd
from omnihal.models.sensenova import ImageFrontEnd
from omnihal.models.text import TextFrontEnd
from omnihal.plan import Plan
from omnihal.runtime import checks
from omnihal.runtime.client import Client
from omnihal.runtime.errors import EngineError
from omnihal.runtime.messages import Ready
from omnihal.server.budget import Budget
from omnihal.server.engine_stats import EngineStats
from omnihal.server.errors import FINAL, ApiError, as_api_error
from omnihal.server.job import Job, Run, Work
from omnihal.server.metrics import Metrics
from omnihal.server.options import ServerOptions
from omnihal.server.sleeper import Change, Sleeper
from omnihal.server.supervisor import Phase, Supervisor

if TYPE_CHECKING:
    from omnihal.speech.speaker import Speaker
    from omnihal.speech.voices import Voices
    from omnihal.text.writer import Writer

T = TypeVar("T")
Kind = Literal["speech", "text", "image"]

_KINDS: dict[type, Kind] = {SpeechFrontEnd: "speech", TextFrontEnd: "text", ImageFrontEnd: "image"}
_NAMES: dict[Kind, str] = {"speech": "a speech model", "text": "a text model", "image": "an image model"}
_ROUTES: dict[Kind, str] = {
    "speech": "/v1/audio/speech",
    "text": "/v1/chat/completions",
    "image": "/v1/images/generations or /v1/chat/completions",
}
_NOT_READY = {
    "loading": "the model is still loading; /ready answers 200 once it is warm",
    "falling_asleep": "the model is going to sleep; POST /wake_up wakes it",
    "asleep": "the model is asleep; POST /wake_up wakes it",
    "waking": "the model is waking; /ready answers 200 once it is warm",
    "restarting": "the worker ended, and is being started again",
    "failed": "the worker ended, and could not be started again",
    "stopping": "the server is stopping",
}


class Service:
    def __init__(self, plan: Plan, options: ServerOptions) -> None:
        """Starts nothing. The engine runs in a worker process, unless the settings ask for a thread."""
        if plan.settings.worker == "auto":
            plan = replace(plan, settings=replace(plan.settings, worker="process"))
        if isinstance(plan.front_end, SpeechFrontEnd) and plan.front_end.task == "custom_voice":
            for voice in options.voice_aliases.values():
                checks.choice("--voice-alias voice", voice, plan.front_end.layout.voices)
        if options.image_defaults:
            defaults: Any = options.image_defaults
            as_painter(plan.front_end).drawing("A trial of the defaults.", defaults, None)
        self.plan, self.options = plan, options
        self.model_name = options.served_model_name or plan.checkpoint.name
        self.kind = _KINDS[type(plan.front_end)]
        self.created = int(time.time())
        self.capacity = plan.settings.max_batch + options.max_queued_requests
        self.metrics, self.budget = Metrics(), Budget()
        self.open_sockets = 0
        self.supervisor = Supervisor(plan, self._adopt, self.metrics.restarts.inc)
        self.sleeper = Sleeper(self.supervisor, lambda: self.admitted, self._check_loaded)
        self.stats = EngineStats(self.supervisor)
        self._models: dict[Kind, Any] = {}  # The `Speaker`, `Writer` or `Painter` over the latest worker.
        self._jobs: set[Job[Any]] = set()
        self._lock = threading.Lock()
        self._stopping = False
        self.metrics.ready.set_function(lambda: self.phase == "ready")
        self.metrics.asleep.set_function(lambda: self.supervisor.asleep)
        self.metrics.admitted.set_function(lambda: self.admitted)

    def load(self, wait: bool = False) -> None:
        """Loads and warms up in the background, once. With `wait`, blocks, and raises if the load fails."""
        self.supervisor.start()
        if wait and self.supervisor.settled.wait() and self.supervisor.failure:
            raise self.supervisor.failure

    def drain(self) -> None:
        """Refuses new work. What runs goes on, until `admitted` is 0."""
        self._stopping = True

    def close(self) -> None:
        """Fails what still runs, and ends the worker. Blocks."""
        self.drain()
        with self._lock:
            jobs = list(self._jobs)
        for job in jobs:
            job.fail(ApiError(503, _NOT_READY["stopping"], code="stopping"))
        self.supervisor.close()

    @property
    def phase(self) -> Phase | Change | Literal["stopping"]:
        return "stopping" if self._stopping else self.sleeper.change or self.supervisor.phase

    @property
    def admitted(self) -> int:
        with self._lock:
            return sum(job.places for job in self._jobs)

    @property
    def ready(self) -> Ready:
        """The worker's platform, dtype and limits. 503 until it is warm."""
        self.check_ready()
        assert self.supervisor.client is not None
        return self.supervisor.client.ready

    @property
    def speaker(self) -> Speaker:
        """400 for a model of another kind, and 503 until it is warm. Do not keep it past one job."""
        return self._model_of("speech")

    @property
    def writer(self) -> Writer:
        """As `speaker`."""
        return self._model_of("text")

    @property
    def painter(self) -> Painter:
        """As `speaker`."""
        return self._model_of("image")

    @cached_property
    def voices(self) -> Voices:
        """The saved voices. Its calls read the disk, so make them through `call` or `asyncio.to_thread`."""
        from omnihal.speech.voices import Voices

        return Voices(self.plan.settings.voices_dir)

    def check_kind(self, kind: Kind) -> None:
        """An image model is a text model too."""
        if kind != self.kind and (self.kind, kind) != ("image", "text"):
            message = (
                f"{self.model_name} is {_NAMES[self.kind]}, not {_NAMES[kind]}; use {_ROUTES[self.kind]}"
            )
            raise ApiError(400, message, param="model", code="wrong_model_kind")

    def check_model(self, name: str | None, aliases: Collection[str] = ()) -> None:
        """404 unless `name` is left out, is the served name, or is one of `aliases`."""
        if name and name != self.model_name and name not in aliases:
            message = f"unknown model {reprlib.repr(name)}; this server has: {self.model_name}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def check_ready(self) -> None:
        if (phase := self.phase) != "ready":
            lasting = phase in ("falling_asleep", "asleep")
            raise ApiError(503, _NOT_READY[phase], code=phase, headers=FINAL if lasting else None)

    def worker_ended(self, error: BaseException) -> bool:
        """Whether that is the cause of `error`, so that the same request may succeed later."""
        return isinstance(error, EngineError) and self.supervisor.phase != "ready"

    def start(self, *works: Work[T]) -> Job[T]:
        """Admits the works together or not at all, with 429 or 503. Each takes a place, and a thread.

        Their items come as they are made, so several works tag theirs. One's error ends them all.
        """
        self._admit()
        if len(works) > self.capacity:
            message = f"the request asks for {len(works)} results; ask for at most {self.capacity}"
            raise ApiError(400, message, param="n")
        job = Job(works, self.metrics, self.budget, self.options.stall_seconds, self._explain)
        with self._lock:
            if sum(each.places for each in self._jobs) + job.places > self.capacity:
                self.metrics.rejected.labels("queue_full").inc()
                message = f"the server's queue of {self.capacity} requests is full; try again shortly"
                raise ApiError(429, message, code="queue_full")
            self._jobs.add(job)
        try:
            job.begin(self._release)
        except RuntimeError:
            self._release(job)
            message = "the server is out of threads; try again shortly"
            raise ApiError(429, message, code="queue_full") from None
        return job

    async def call(self, request: Request, function: Callable[[Run], T]) -> T:
        """As `start` and `collect`, for one result."""

        def work(run: Run) -> Iterator[T]:
            yield function(run)

        return (await self.start(work).collect(request))[0]

    def _adopt(self, client: Client) -> None:
        front_end = self.plan.front_end
        if isinstance(front_end, SpeechFrontEnd):
            from omnihal.speech.speaker import Speaker

            self._models["speech"] = Speaker(front_end, client, self.voices)
        else:
            from omnihal.text.writer import Writer

            self._models["text"] = Writer(front_end, client)
        if isinstance(front_end, ImageFrontEnd):
            self._models["image"] = Painter(front_end, client)

    def _model_of(self, kind: Kind) -> Any:
        self.check_kind(kind)
        self._admit()
        return self._models[kind]

    def _check_loaded(self) -> None:
        if self.phase != "asleep":
            self.check_ready()

    def _admit(self) -> None:
        if self.phase != "ready":
            self.metrics.rejected.labels("not_ready").inc()
        self.check_ready()

    def _release(self, job: Job[Any]) -> None:
        with self._lock:
            self._jobs.remove(job)

    def _explain(self, error: BaseException) -> ApiError:
        if self.worker_ended(error):
            return ApiError(503, str(error), code="worker_ended")
        return as_api_error(error)


async def _service(connection: HTTPConnection) -> Service:
    return connection.app.state.service


Served = Annotated[Service, Depends(_service)]
"""The type of a route's parameter that receives the service."""
