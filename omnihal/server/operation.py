"""The routes that probes and monitors read."""

from typing import Any

from fastapi import APIRouter, Request, Response

from omnihal.server.server import Served, Server
from omnihal.server.service import Service

router = APIRouter()


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(server: Served) -> dict[str, str]:
    """200 while the server is alive, loading and asleep included. 503 while its worker is not."""
    if server.phase in ("restarting", "failed"):
        server.check_ready()
    return {"status": "healthy"}


@router.get("/ready")
@router.head("/ready", include_in_schema=False)
async def ready(server: Served) -> dict[str, str]:
    """200 while the model is warm and requests are taken."""
    server.check_ready()
    return {"status": "ready"}


@router.get("/metrics", response_class=Response)
async def metrics(server: Served) -> Response:
    """Prometheus's text format."""
    return Response(server.metrics.render(await server.stats.read()), media_type="text/plain; version=0.0.4")


@router.get("/v1/models")
async def models(request: Request, server: Served) -> dict[str, Any]:
    cards = [
        _card(server, service, id)
        for service in server.services
        for id in (service.name_for(request), *service.other_names)
    ]
    return {"object": "list", "data": cards}


@router.get("/v1/models/{model:path}")
async def model(model: str, request: Request, server: Served) -> dict[str, Any]:
    if not model:
        return await models(request, server)
    service = server.named(model)
    return _card(server, service, model if model in service.other_names else service.name_for(request))


def _card(server: Server, service: Service, id: str) -> dict[str, Any]:
    return {
        "id": id,
        "object": "model",
        "created": server.created,
        "owned_by": "omnihal",
        "kind": service.kind,
        "max_model_len": service.model.max_context if service.model else None,
    }
