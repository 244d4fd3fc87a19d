"""One of a server's models, and the one way to run work on it.

    @router.post("/v1/audio/speech")
    @body_limit(32 * MIB)
    async def speech(body: SpeechBody, request: Request, server: Served) -> Response:
        service = server.find("speech", body.model, aliases=OPENAI_MODELS)
        speaker = service.speaker

        async def work(job: Job, write: Write) -> None:
            with await speaker.stream(body.input, options, LoopCaller()) as chunks:
                async for chunk in chunks:
                    job.output(len(chunk.audio) / chunk.sample_rate)
                    await write(encoder.add(chunk.audio))

        return StreamedReply(service, work, "audio/wav")

A whole reply, or a WebSocket's, comes of `await service.run(work)`. Nothing on the event loop may block.
"""

from __future__ import annotations

import os
from typing import Protocol, TypeVar

from starlette.requests import HTTPConnection
from starlette.types import Receive

from omnihal.image.painter import Painter
from omnihal.plan import Plan
from omnihal.runtime.errors import EngineError
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.messages import Ready
from omnihal.server.access import is_trusted
from omnihal.server.budget import Budget
from omnihal.server.errors import ApiError, as_api_error
from omnihal.server.job import Job, Work
from omnihal.server.kinds import KINDS, Kind
from omnihal.server.metrics import Metrics
from omnihal.server.options import ServerOptions
from omnihal.server.served_model import ServedModel
from omnihal.server.supervisor import Supervisor
from omnihal.speech.speaker import Speaker
from omnihal.text.writer import Writer
from omnihal.transcription.transcriber import Transcriber

T = TypeVar("T")


class Shared(Protocol):
    """What a service needs of its `Server`."""

    options: ServerOptions
    budget: Budget
    supervisor: Supervisor
    jobs: set[Job]

    def check_ready(self) -> None: ...

    def default(self, kind: Kind) -> Service | None: ...


class Service:
    def __init__(self, server: Shared, index: int, plan: Plan, names: tuple[str, ...]) -> None:
        self._server, self._index, self.plan = server, index, plan
        self.model_name, *self.other_names = names or [plan.checkpoint.name]
        self.public_name = names[0] if names else _without_path(plan.checkpoint)
        """Another name for the model, which tells a stranger nothing of the server's disk."""
        self.names = {self.model_name, self.public_name, *self.other_names}
        self.kinds = [kind for kind, about in KINDS.items() if isinstance(plan.processor, about.ability)]
        self.kind = self.kinds[0]
        """The one that the model is listed as."""
        self.admitted = 0
        """Places that are taken, of `capacity`."""
        self.metrics = Metrics()
        self.metrics.admitted.set_function(lambda: self.admitted)

    @property
    def options(self) -> ServerOptions:
        return self._server.options

    @property
    def model(self) -> ServedModel | None:
        """The latest that became warm."""
        models = self._server.supervisor.models
        return models[self._index] if models else None

    @property
    def capacity(self) -> int:
        """Requests that may run or wait."""
        return self.ready.limits.max_batch + self.options.max_queued_requests

    @property
    def ready(self) -> Ready:
        """The worker's platform, dtype and limits. 503 until it is warm."""
        self._server.check_ready()
        return self._server.supervisor.models[self._index].ready

    @property
    def speaker(self) -> Speaker:
        """503 until it is warm. Do not keep it past one job."""
        return self._admit().speaker

    @property
    def writer(self) -> Writer:
        """As `speaker`."""
        return self._admit().writer

    @property
    def painter(self) -> Painter:
        """As `speaker`."""
        return self._admit().painter

    @property
    def transcriber(self) -> Transcriber:
        """As `speaker`."""
        return self._admit().transcriber

    @property
    def listener(self) -> ServedModel | None:
        """The model beside this one that finds the words of a clip to clone, if there is one."""
        service = self._server.default("transcription")
        return service.model if service else None

    def name_for(self, caller: HTTPConnection) -> str:
        return self.model_name if is_trusted(caller) else self.public_name

    def worker_ended(self, error: BaseException) -> bool:
        """Whether that is the cause of `error`, so that the same request may succeed later."""
        return isinstance(error, EngineError) and self._server.supervisor.phase != "ready"

    async def run(self, work: Work[T], receive: Receive | None = None, places: int = 1) -> T:
        """Admits the work, or refuses it with 429 or 503, and then is as `Job.run`.

        It takes a place for each request that it gives the engine at once.
        """
        self._admit()
        if places > (capacity := self.capacity):
            message = f"the request asks for {places} results; ask for at most {capacity}"
            raise ApiError(400, message, param="n")
        if self.admitted + places > capacity:
            self.metrics.rejected.labels("queue_full").inc()
            message = f"the server's queue of {capacity} requests is full; try again shortly"
            raise ApiError(429, message, code="queue_full")
        job = Job(self.metrics, self._server.budget, self.options.stall_seconds)
        self._server.jobs.add(job)
        self.admitted += places
        try:
            return await job.run(work, receive, self._explain)
        finally:
            self._server.jobs.remove(job)
            self.admitted -= places

    def _admit(self) -> ServedModel:
        try:
            self._server.check_ready()
        except ApiError:
            self.metrics.rejected.labels("not_ready").inc()
            raise
        return self._server.supervisor.models[self._index]

    def _explain(self, error: BaseException) -> ApiError:
        if self.worker_ended(error):
            return ApiError(503, str(error), code="worker_ended")
        return as_api_error(error)


def _without_path(checkpoint: Checkpoint) -> str:
    if checkpoint.repository or checkpoint.folder is None:
        return checkpoint.name
    return os.path.basename(os.path.normpath(checkpoint.folder))
