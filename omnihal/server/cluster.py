"""Replicas of the server, as a Ray Serve application: `serve run omnihal.server.cluster:build model=...`."""

import asyncio
import importlib.util
from collections.abc import Mapping
from functools import partial
from typing import Any

from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.limits import LARGEST_DEFAULT_BATCH

if importlib.util.find_spec("ray") is None:
    raise InvalidRequest("a cluster needs ray; run: pip install 'omnihal[ray]'")

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnihal.platforms.errors import Error
from omnihal.runtime.distributed.encoding import decode
from omnihal.runtime.worker.caller import LoopCaller
from omnihal.server.app import create_app
from omnihal.server.cluster_arguments import Arguments
from omnihal.server.cluster_prefill import Prefillers
from omnihal.server.cluster_ranks import launch_ranks
from omnihal.server.cluster_routing import LeastBusy
from omnihal.server.cluster_voices import Keeper, KeptVoices
from omnihal.server.heap import bound_free_memory
from omnihal.server.hosting import DRAIN_SECONDS
from omnihal.server.listings import make_listings
from omnihal.server.server import Server

__all__ = ["build"]

# Ray's own limits lie this far above a replica's. So a request too many gets the replica's quick 429, and
# neither probes nor idle WebSockets wait in Ray's queue.
_HEADROOM = 4096
_ON_HEAD_NODE = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


def build(args: Mapping[str, Any]) -> serve.Application:
    """Takes `model`, `allow_anonymous`, the fields of `Placement` and `Prefilling`, and `serve`'s flags."""
    arguments = Arguments.parse(args)
    keeper = serve.deployment(Keeper, name="voices", ray_actor_options=_ON_HEAD_NODE, max_ongoing_requests=64)
    voices, prefillers = keeper.bind(arguments.settings.voices_dir), None
    if arguments.prefilling.prefill_replicas:
        own = arguments.for_prefill
        prefillers = _deployment(PrefillReplica, "prefill", own).bind(own, voices)
    return _deployment(serve.ingress()(Replica), "model", arguments).bind(arguments, voices, prefillers)


def _deployment(replica: Any, name: str, arguments: Arguments) -> serve.Deployment:
    placement, settings = arguments.placement, arguments.settings
    each = (settings.max_batch or LARGEST_DEFAULT_BATCH) + arguments.options.max_queued_requests
    limit = len(arguments.models) * each + _HEADROOM
    replicas = serve.deployment(
        replica,
        name=name,
        num_replicas=placement.num_replicas,
        ray_actor_options=placement.actor_options,
        max_ongoing_requests=limit,
        max_queued_requests=limit,
        request_router_config=RequestRouterConfig(request_router_class=LeastBusy),  # type: ignore[arg-type]
        health_check_period_s=0.5,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        max_constructor_retry_count=3,
    )
    if settings.launched:
        replicas = replicas.options(placement_group_bundles=[placement.bundle] * settings.ranks)
    return replicas


class _Loaded:
    def __init__(self, arguments: Arguments, keeper: DeploymentHandle) -> None:
        """Ray routes nothing here until this returns. The device is chosen now, on this node."""
        bound_free_memory()
        listings = make_listings(arguments.models, arguments.settings, arguments.options)
        self._ranks = launch_ranks(arguments) if arguments.settings.launched else []
        self._server = Server(listings, arguments.options, KeptVoices(keeper))
        self._server.load(wait=True)
        if arguments.prefilling.prefill_replicas:  # So that no request waits for the files to be hashed.
            for service, model in zip(self._server.services, self._server.supervisor.models, strict=True):
                if "text" in service.kinds or "image" in service.kinds:
                    model.transfers.origin()

    async def check_health(self) -> None:
        if self._server.phase != "ready":
            # Ray starts another replica, so a worker that was restarted here would only take its memory.
            await asyncio.to_thread(self._server.close)
            # To read an error of ours, Ray's controller would stop for seconds to import torch.
            raise RuntimeError("the replica's worker has ended")


class Replica(_Loaded):
    def __init__(
        self, arguments: Arguments, keeper: DeploymentHandle, prefill: DeploymentHandle | None
    ) -> None:
        super().__init__(arguments, keeper)
        if prefill is not None:
            prefillers = Prefillers(prefill, arguments.prefilling)
            for index, model in enumerate(self._server.supervisor.models):
                model.transfers.sender = partial(prefillers.ask, index)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        """Ray runs the application's lifespan, whose end closes the worker."""
        app = create_app(self._server)
        app.add_middleware(_NameReplica, name=serve.get_replica_context().replica_id.unique_id)
        return app


class PrefillReplica(_Loaded):
    """It has no route: only the other replicas can call it."""

    async def prefill(self, model: int, prefill: bytes) -> bytes | str:
        """The transfer, or why there is none."""
        try:
            return await self._server.supervisor.models[model].transfers.send(decode(prefill), LoopCaller())
        except Error as error:
            return str(error)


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
