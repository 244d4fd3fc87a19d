"""The routes that probes and monitors read."""

from typing import Any

from fastapi import APIRouter, Response

from omnihal.server.service import Served, Service

router = APIRouter()


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(service: Served) -> dict[str, str]:
    """200 while the server is alive, loading and asleep included. 503 while its worker is not."""
    if service.phase in ("restarting", "failed"):
        service.check_ready()
    return {"status": "healthy"}


@router.get("/ready")
@router.head("/ready", include_in_schema=False)
async def ready(service: Served) -> dict[str, str]:
    """200 while the model is warm and requests are taken."""
    service.check_ready()
    return {"status": "ready"}


@router.get("/metrics", response_class=Response)
async def metrics(service: Served) -> Response:
    """Prometheus's text format."""
    return Response(
        service.metrics.render(await service.stats.read()), media_type="text/plain; version=0.0.4"
    )


@router.get("/v1/models")
async def models(service: Served) -> dict[str, Any]:
    return {"object": "list", "data": [_card(service)]}


@router.get("/v1/models/{model:path}")
async def model(model: str, service: Served) -> dict[str, Any]:
    service.check_model(model)
    return _card(service) if model else await models(service)


def _card(service: Service) -> dict[str, Any]:
    client = service.supervisor.client
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.created,
        "owned_by": "omnihal",
        "kind": service.kind,
        "max_model_len": client.ready.limits.max_context if client else None,
    }
