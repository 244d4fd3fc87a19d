"""Replicas of the server, as a Ray Serve application: `serve run omnihal.server.cluster:build model=...`."""

import asyncio
import importlib.util
from collections.abc import Mapping
from typing import Any

from omnihal.runtime.errors import InvalidRequest

if importlib.util.find_spec("ray") is None:
    raise InvalidRequest("a cluster needs ray; run: pip install 'omnihal[ray]'")

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnihal.plan import Plan
from omnihal.server.app import create_app
from omnihal.server.cluster_arguments import Arguments
from omnihal.server.cluster_routing import LeastBusy
from omnihal.server.cluster_voices import Keeper, KeptVoices
from omnihal.server.heap import bound_free_memory
from omnihal.server.hosting import DRAIN_SECONDS
from omnihal.server.service import Service

__all__ = ["build"]

# Ray's own limits lie this far above a replica's. So a request too many gets the replica's quick 429, and
# neither probes nor idle WebSockets wait in Ray's queue.
_HEADROOM = 4096
_ON_HEAD_NODE = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


def build(args: Mapping[str, Any]) -> serve.Application:
    """Takes `model`, the fields of `Placement`, and the flags of `omnihal serve` with underscores."""
    arguments = Arguments.parse(args)
    placement, settings = arguments.placement, arguments.settings
    limit = settings.max_batch + arguments.options.max_queued_requests + _HEADROOM
    keeper = serve.deployment(Keeper, name="voices", ray_actor_options=_ON_HEAD_NODE, max_ongoing_requests=64)
    replicas = serve.deployment(
        serve.ingress()(Replica),
        name="model",
        num_replicas=placement.num_replicas,
        ray_actor_options={
            "num_cpus": placement.num_cpus,
            "num_gpus": placement.num_gpus,
            "resources": placement.resources or {},
        },
        max_ongoing_requests=limit,
        max_queued_requests=limit,
        request_router_config=RequestRouterConfig(request_router_class=LeastBusy),  # type: ignore[arg-type]
        health_check_period_s=0.5,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        max_constructor_retry_count=3,
    )
    return replicas.bind(arguments, keeper.bind(settings.voices_dir))


class Replica:
    def __init__(self, arguments: Arguments, keeper: DeploymentHandle) -> None:
        """Ray routes nothing here until this returns. The device is chosen now, on this node."""
        bound_free_memory()
        self._service = Service(Plan.make(arguments.model, arguments.settings), arguments.options)
        self._service.voices = KeptVoices(keeper)
        self._service.load(wait=True)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        """Ray runs the application's lifespan, whose end closes the worker."""
        app = create_app(self._service)
        app.add_middleware(_NameReplica, name=serve.get_replica_context().replica_id.unique_id)
        return app

    async def check_health(self) -> None:
        if self._service.phase != "ready":
            # Ray starts another replica, so a worker that was restarted here would only take its memory.
            await asyncio.to_thread(self._service.close)
            # To read an error of ours, Ray's controller would stop for seconds to import torch.
            raise RuntimeError("the replica's worker has ended")


class _NameReplica:
    def __init__(self, app: ASGIApp, name: str) -> None:
        self._app, self._name = app, name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["x-replica-id"] = self._name
                del headers["x-request-id"]  # Ray's proxy adds it.
            await send(message)

        await self._app(scope, receive, send_named)
