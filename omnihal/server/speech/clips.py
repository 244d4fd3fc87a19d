"""`POST /v1/audio/speech`: one text, as a whole clip, a raw stream or server-sent events."""

import base64
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

from fastapi import APIRouter, Request, Response
from starlette.types import Message, Receive, Scope, Send

from omnihal.audio.encoding import FORMATS
from omnihal.runtime.errors import Cancelled
from omnihal.server.bodies import body_limit
from omnihal.server.budget import MIB
from omnihal.server.errors import ApiError
from omnihal.server.gate import request_id
from omnihal.server.job import Job, Run
from omnihal.server.responses import EVENT_STREAM, Allowance, JobResponse, event, whole_response
from omnihal.server.service import Served, Service
from omnihal.server.speech import synthesis
from omnihal.server.speech.endings import record_ending
from omnihal.server.speech.fields import SpeechFields
from omnihal.server.speech.names import check_model
from omnihal.server.speech.synthesis import Outcome
from omnihal.server.speech.translation import Call, clip_loader, format_of, translate

MAX_BODY_BYTES = 32 * MIB
_MEDIA_TYPES = [*(format.media_type for format in FORMATS.values()), EVENT_STREAM]

router = APIRouter()


class SpeechBody(SpeechFields):
    input: str
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None


@router.post(
    "/v1/audio/speech",
    response_class=Response,
    responses={200: {"content": {media_type: {} for media_type in _MEDIA_TYPES}}},
)
@body_limit(MAX_BODY_BYTES)
async def speech(body: SpeechBody, request: Request, service: Served) -> Response:
    check_model(service, body.model)
    delivery = _delivery(body, request.headers.get("accept", ""))
    synthesis.check_input(body.input, streamed=delivery != "whole")
    speaker = service.speaker

    def call(run: Run) -> Call:
        return translate(body, service, speaker, clip_loader(service, run))

    if delivery == "whole":
        return await _whole(body, call, request, service)
    outcome, as_events = Outcome(), delivery == "events"
    job = service.start(partial(_stream, body.input, call, outcome, request_id(request), as_events))
    await job.started(request)
    if as_events:
        return _Events(job, outcome)
    return JobResponse(job, format_of(body).media_type, _audio_headers(outcome))


def _delivery(body: SpeechBody, accept: str) -> Literal["whole", "raw", "events"]:
    if body.stream_format == "sse":
        return "events"
    if body.stream is False:
        return "whole"
    if body.stream_format is None and EVENT_STREAM in accept.lower():
        return "events"
    return "raw" if body.stream or body.stream_format or body.response_format == "pcm" else "whole"


async def _whole(
    body: SpeechBody, call: Callable[[Run], Call], request: Request, service: Service
) -> Response:
    outcome = Outcome()
    clip = await service.call(
        request, lambda run: synthesis.whole(body.input, call(run), run, outcome, Allowance("input"))
    )
    headers = _audio_headers(outcome) | {
        "X-Finish-Reason": str(outcome.finish_reason),
        "X-Prompt-Tokens": str(outcome.prompt_tokens),
        "X-Completion-Tokens": str(outcome.frames),
    }
    return whole_response([clip], format_of(body).media_type, headers)


def _stream(
    text: str, call: Callable[[Run], Call], outcome: Outcome, id: str, as_events: bool, run: Run
) -> Iterator[bytes]:
    reason: str | None = "error"
    try:
        for piece in synthesis.streamed(text, call(run), run, outcome):
            yield _delta(piece) if as_events else piece
        reason = outcome.finish_reason
    except (Cancelled, GeneratorExit):
        reason = "cancelled"
        raise
    finally:
        record_ending(id, reason, outcome)


def _audio_headers(outcome: Outcome) -> dict[str, str]:
    return {"X-Sample-Rate": str(outcome.sample_rate), "X-Channels": "1", "X-Bit-Depth": "16"}


def _delta(piece: bytes) -> bytes:
    return event({"type": "speech.audio.delta", "audio": base64.b64encode(piece).decode()})


class _Events(JobResponse):
    """After an error event the connection is dropped too, since some clients skip events they do not know."""

    def __init__(self, job: Job[bytes], outcome: Outcome) -> None:
        self._outcome, self._failed = outcome, False
        super().__init__(job, EVENT_STREAM, _audio_headers(outcome), self._error_event, self._done_event)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_but_for_a_false_end(message: Message) -> None:
            if message.get("more_body") or not self._failed:
                await send(message)

        await super().__call__(scope, receive, send_but_for_a_false_end)

    def _error_event(self, error: ApiError) -> bytes:
        self._failed = True
        return event({"type": "speech.audio.error", "error": error.body()})

    def _done_event(self) -> bytes:
        usage, reason = self._outcome.usage(), self._outcome.finish_reason
        return event({"type": "speech.audio.done", "usage": usage, "finish_reason": reason})
