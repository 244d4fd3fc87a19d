"""The routes that free the device's memory and take it back, under vLLM's and vLLM-Omni's names."""

import logging
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from omnihal.platforms.errors import Error
from omnihal.server.errors import ApiError
from omnihal.server.json_input import JsonRoute
from omnihal.server.schema import Items
from omnihal.server.server import Served, Server

log = logging.getLogger("omnihal")
router = APIRouter(route_class=JsonRoute)


class Stages(BaseModel):
    stage_ids: Annotated[Items[int], Field(max_length=64)] = [0]
    """Only echoed: the stages of a model sleep and wake together."""

    def acknowledged(self) -> dict[str, Any]:
        return {"status": "SUCCESS", "acks": [{"stage_id": id, "status": "SUCCESS"} for id in self.stage_ids]}


class SleepBody(Stages):
    level: Annotated[int, Field(ge=1, le=2, strict=True)] = 2


@router.get("/is_sleeping")
async def is_sleeping(server: Served) -> dict[str, bool]:
    """True from when the memory is free until a wake has succeeded."""
    return {"is_sleeping": server.supervisor.asleep}


@router.post("/sleep")
async def sleep(
    request: Request, server: Served, level: Annotated[int, Query(ge=1, le=2)] = 1
) -> dict[str, bool]:
    """Answers once the memory is free. Level 1 moves the weights to the host, and level 2 drops them."""
    if b"level" in await request.body():
        raise ApiError(400, "this route takes level in its query, as in /sleep?level=2", param="level")
    await _sleep(server, level)
    return await is_sleeping(server)


@router.post("/wake_up")
async def wake_up(server: Served) -> dict[str, bool]:
    """Answers once the model is warm."""
    await _wake(server)
    return await is_sleeping(server)


@router.post("/v1/omni/sleep")
async def omni_sleep(request: Request, server: Served, body: SleepBody | None = None) -> dict[str, Any]:
    if "level" in request.query_params:
        raise ApiError(400, 'this route takes level in its body, as in {"level": 1}', param="level")
    body = body or SleepBody()
    await _sleep(server, body.level)
    return body.acknowledged()


@router.post("/v1/omni/wakeup")
async def omni_wakeup(server: Served, body: Stages | None = None) -> dict[str, Any]:
    return (body or Stages()).acknowledged() if await _wake(server) else {"status": "SKIPPED", "acks": []}


async def _sleep(server: Server, level: int) -> None:
    if not server.options.may_sleep:
        message = "a call reaches one replica, whose devices Ray would still hold; lower num_replicas instead"
        raise ApiError(400, message, code="sleep_unavailable")
    try:
        await server.sleeper.sleep(level)
    except Error as error:
        raise _failure("sleep", error) from error


async def _wake(server: Server) -> bool:
    try:
        return await server.sleeper.wake()
    except Error as error:
        raise _failure("wake", error) from error


def _failure(verb: str, error: Error) -> ApiError:
    """Whatever the cause, it is not in the caller's request."""
    log.error("the model could not %s: %s", verb, error)
    message = f"the model could not {verb}, and the call may be repeated: {error}"
    return ApiError(500, message, code=f"{verb}_failed")
