"""`POST /v1/audio/speech/batch`: several whole clips, of which each succeeds or fails alone."""

import asyncio
import base64
import json
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from omnihal.runtime.worker.pools import offload
from omnihal.server.bodies import body_limit
from omnihal.server.errors import ApiError, as_api_error
from omnihal.server.gate import request_id
from omnihal.server.job import Job, together
from omnihal.server.json_input import JsonRoute
from omnihal.server.responses import Allowance, json_response
from omnihal.server.server import Served
from omnihal.server.service import Service
from omnihal.server.speech import synthesis
from omnihal.server.speech.clips import MAX_BODY_BYTES, SpeechBody
from omnihal.server.speech.fields import SpeechFields
from omnihal.server.speech.names import OPENAI_MODELS
from omnihal.server.speech.synthesis import Outcome
from omnihal.server.speech.translation import clip_loader, translate

MAX_ITEMS = 32
MAX_CHARACTERS = 150_000

router = APIRouter(route_class=JsonRoute)


class BatchBody(SpeechFields):
    """Its speech fields hold for the items that leave them out."""

    items: list[Any] = Field(min_length=1, max_length=MAX_ITEMS)
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None


@dataclass(frozen=True, order=True)
class _Result:
    index: int
    succeeded: bool
    json: bytes


@router.post("/v1/audio/speech/batch")
@body_limit(MAX_BODY_BYTES)
async def batch(body: BatchBody, request: Request, server: Served) -> Response:
    service = server.find("speech", body.model, OPENAI_MODELS)
    _refuse_streaming(body)
    texts = [item.get("input") for item in body.items if isinstance(item, dict)]
    if (characters := sum(len(text) for text in texts if isinstance(text, str))) > MAX_CHARACTERS:
        message = f"the items have {characters} characters, and the most is {MAX_CHARACTERS}; send fewer"
        raise ApiError(413, message, param="items", code="too_large")
    shared = _Batch(body, service)
    # More at once than the engine runs would only take places in the queue from other callers.
    lanes = min(len(body.items), service.ready.limits.max_batch)
    results = await service.run(partial(shared.run, lanes), request.receive, lanes)
    total, succeeded = len(results), sum(result.succeeded for result in results)
    head = {"id": request_id(request), "total": total, "succeeded": succeeded, "failed": total - succeeded}
    return json_response(head, "results", [result.json for result in sorted(results)])


class _Batch:
    def __init__(self, body: BatchBody, service: Service) -> None:
        self._body, self._service, self._speaker = body, service, service.speaker
        self._waiting = deque(enumerate(body.items))
        self._allowance, self._lock = Allowance("input"), asyncio.Lock()
        self._shared_clip: bytes | ApiError | None = None

    async def run(self, lanes: int, job: Job) -> list[_Result]:
        return [result for lane in await together(self._lane(job) for _ in range(lanes)) for result in lane]

    async def _lane(self, job: Job) -> list[_Result]:
        results = []
        while self._waiting:
            index, item = self._waiting.popleft()
            try:
                results.append(await self._speak(index, item, job))
            except Exception as error:
                if self._service.worker_ended(error):
                    raise
                failure = {"index": index, "status": "error", "error": as_api_error(error).body()}
                results.append(_Result(index, False, json.dumps(failure).encode()))
        return results

    async def _speak(self, index: int, item: object, job: Job) -> _Result:
        if not isinstance(item, dict):
            raise ApiError(400, "an item must be an object with an input", param="items")
        own, outcome = SpeechBody.model_validate(item), Outcome()
        _refuse_streaming(own)
        synthesis.check_input(own.input, streamed=False)
        call = await translate(own.over(self._body), self._service, self._speaker, partial(self._clip, job))
        clip = await synthesis.whole(own.input, call, job, outcome, self._allowance)
        about = {
            "index": index,
            "status": "success",
            "format": call.format.name,
            "media_type": call.format.media_type,
            "finish_reason": outcome.finish_reason,
            "usage": outcome.usage(),
        }
        return _Result(index, True, await offload("outputs", _with_audio, about, clip))

    async def _clip(self, job: Job, source: str) -> bytes:
        """The batch's own clip is fetched once."""
        load = clip_loader(self._service, job)
        if source != self._body.ref_audio:
            return await load(source)
        async with self._lock:
            if self._shared_clip is None:
                try:
                    self._shared_clip = await load(source)
                except ApiError as error:
                    self._shared_clip = error
        if isinstance(self._shared_clip, ApiError):
            raise self._shared_clip
        return self._shared_clip


def _refuse_streaming(body: BatchBody | SpeechBody) -> None:
    if body.stream or body.stream_format == "sse":
        message = "a batch is not streamed; use /v1/audio/speech for each text"
        raise ApiError(400, message, param="stream" if body.stream else "stream_format")


def _with_audio(members: dict[str, Any], clip: bytes) -> bytes:
    """The JSON encoder would hold the interpreter, and so the event loop, while it scanned all the audio."""
    return b"".join([json.dumps(members)[:-1].encode(), b', "audio_data": "', base64.b64encode(clip), b'"}'])
