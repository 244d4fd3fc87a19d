"""How this process's latest streams ended. A raw stream has nowhere to say so itself."""

from collections import OrderedDict
from typing import Any

from fastapi import APIRouter

from omnihal.server.errors import ApiError
from omnihal.server.speech.synthesis import Outcome

KEPT_ENDINGS = 4096

router = APIRouter()
_by_id: OrderedDict[str, dict[str, Any]] = OrderedDict()


def record_ending(id: str, reason: str | None, outcome: Outcome) -> None:
    tokens, frames = outcome.prompt_tokens, outcome.frames
    usage = {"prompt_tokens": tokens, "completion_tokens": frames, "total_tokens": tokens + frames}
    _by_id[id] = {"request_id": id, "finish_reason": reason, "usage": usage}
    _by_id.move_to_end(id)
    if len(_by_id) > KEPT_ENDINGS:
        _by_id.popitem(last=False)


@router.get("/v1/audio/speech/{request_id}")
async def ending(request_id: str) -> dict[str, Any]:
    """How a stream ended, by its `X-Request-Id`: stop, length, cancelled or error."""
    if (found := _by_id.get(request_id)) is None:
        message = f"none of the last {KEPT_ENDINGS} streams to end had this request id"
        raise ApiError(404, message, param="request_id", code="not_found")
    return found
