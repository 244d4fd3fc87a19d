"""What stands behind one address: a `Service` for each model, and all that they share."""

from __future__ import annotations

import re
import reprlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NoReturn

from fastapi import Depends
from starlette.requests import HTTPConnection

from omnihal.models.protocols import Speaks, as_painter
from omnihal.plan import Plan
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.server.budget import Budget
from omnihal.server.engine_stats import EngineStats
from omnihal.server.errors import FINAL, ApiError
from omnihal.server.job import Job
from omnihal.server.kinds import KINDS, OPENAI_CHAT_MODELS, Kind
from omnihal.server.listings import Listing
from omnihal.server.metrics import ServerMetrics
from omnihal.server.options import ServerOptions
from omnihal.server.service import Service
from omnihal.server.sleeper import Change, Sleeper
from omnihal.server.supervisor import Phase, Supervisor
from omnihal.speech.voices import Voices

_NOT_READY = {
    "loading": "the model is still loading; /ready answers 200 once it is warm",
    "falling_asleep": "the model is going to sleep; POST /wake_up wakes it",
    "asleep": "the model is asleep; POST /wake_up wakes it",
    "waking": "the model is waking; /ready answers 200 once it is warm",
    "restarting": "the worker ended, and is being started again",
    "failed": "the worker ended, and could not be started again",
    "stopping": "the server is stopping",
}


class Server:
    """Its models have one worker, so they load, sleep and restart together."""

    def __init__(
        self, listings: Sequence[Listing], options: ServerOptions, voices: Voices | None = None
    ) -> None:
        """Starts nothing. The engines run in a worker process, unless the settings ask for a thread."""
        self.options, self.created = options, int(time.time())
        self.services = [
            Service(self, index, _in_a_process(each.plan), each.names) for index, each in enumerate(listings)
        ]
        self.kinds = {kind for service in self.services for kind in service.kinds}
        self.converses = self.kinds >= {"transcription", "text", "speech"}
        self.chat_aliases = OPENAI_CHAT_MODELS if self.converses else None
        """A voice agent's framework has a default name for each of its three models."""
        self._check_names()
        self._check_options()
        plans = [service.plan for service in self.services]
        self.metrics = ServerMetrics({service.model_name: service.metrics for service in self.services})
        self.budget = Budget()
        self.open_sockets = 0
        self.voices = Voices(plans[0].settings.voices_dir) if voices is None else voices
        """The saved voices. Its calls read the disk, so make them off the event loop."""
        self.supervisor = Supervisor(plans, self.voices, self.metrics.restarts.inc)
        self.stats = EngineStats(self.supervisor)
        self.jobs: set[Job] = set()
        self.sleeper = Sleeper(self.supervisor, self.jobs.copy, self._check_loaded, options.sleep_seconds)
        self._stopping = False
        self.metrics.ready.set_function(lambda: self.phase == "ready")
        self.metrics.asleep.set_function(lambda: self.supervisor.asleep)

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
        for job in self.jobs.copy():
            job.fail(ApiError(503, _NOT_READY["stopping"], code="stopping"))
        self.supervisor.close()

    @property
    def phase(self) -> Phase | Change | Literal["stopping"]:
        return "stopping" if self._stopping else self.sleeper.change or self.supervisor.phase

    @property
    def admitted(self) -> int:
        return sum(service.admitted for service in self.services)

    def check_ready(self) -> None:
        if (phase := self.phase) != "ready":
            lasting = phase in ("falling_asleep", "asleep")
            raise ApiError(503, _NOT_READY[phase], code=phase, headers=FINAL if lasting else None)

    def find(self, kind: Kind, name: str | None = None, aliases: re.Pattern[str] | None = None) -> Service:
        """The model of that name or, with none or with one of `aliases`, the `default`. Or 400 or 404."""
        default = self.default(kind)
        for service in self.services:
            if name in service.names:
                return service if kind in service.kinds else self._wrong_kind([service], kind)
        if default is None:
            self._wrong_kind(self.services, kind)
        return self.named(name) if name and not (aliases and aliases.fullmatch(name)) else default

    def default(self, kind: Kind) -> Service | None:
        """The first that is listed as that kind or, failing that, the first that can do its work."""
        able = (service for service in self.services if kind in service.kinds)
        return min(able, key=lambda service: service.kind != kind, default=None)

    def named(self, name: str) -> Service:
        for service in self.services:
            if name in service.names:
                return service
        names = ", ".join(name for each in self.services for name in (each.model_name, *each.other_names))
        message = f"unknown model {reprlib.repr(name)}; this server has: {names}"
        raise ApiError(404, message, param="model", code="model_not_found")

    @staticmethod
    def _wrong_kind(services: Sequence[Service], kind: Kind) -> NoReturn:
        are = " and ".join(f"{each.public_name} is {KINDS[each.kind].noun}" for each in services)
        routes = " or ".join(dict.fromkeys(KINDS[each.kind].routes for each in services))
        message = f"{are}, not {KINDS[kind].noun}; use {routes}"
        raise ApiError(400, message, param="model", code="wrong_model_kind")

    def _check_names(self) -> None:
        names = [name for service in self.services for name in service.names]
        if shared := [name for name in names if names.count(name) > 1]:
            raise InvalidRequest(
                f"two models go by {shared[0]!r}; give one a served_model_name of its own in --model-settings"
            )

    def _check_options(self) -> None:
        speaker = self.default("speech")
        processor = speaker.plan.processor if speaker else None
        if isinstance(processor, Speaks) and processor.task == "custom_voice":
            for voice in self.options.voice_aliases.values():
                checks.choice("--voice-alias voice", voice, processor.voices)
        if self.options.image_defaults:
            defaults: Any = self.options.image_defaults
            for service in [each for each in self.services if "image" in each.kinds] or self.services:
                as_painter(service.plan.processor).drawing("A trial of the defaults.", defaults, None)

    def _check_loaded(self) -> None:
        if self.phase != "asleep":
            self.check_ready()


def _in_a_process(plan: Plan) -> Plan:
    if plan.settings.worker == "auto":
        return replace(plan, settings=replace(plan.settings, worker="process"))
    return plan


async def _server(connection: HTTPConnection) -> Server:
    return connection.app.state.server


Served = Annotated[Server, Depends(_server)]
"""The type of a route's parameter that receives the server."""
