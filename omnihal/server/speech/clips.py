"""`POST /v1/audio/speech`: one text, as a whole clip, a raw stream or server-sent events."""

import asyncio
import base64
from typing import Literal

from fastapi import APIRouter, Request, Response

from omnihal.audio.encoding import FORMATS
from omnihal.server.bodies import body_limit
from omnihal.server.budget import MIB
from omnihal.server.gate import request_id
from omnihal.server.job import Job
from omnihal.server.json_input import JsonRoute
from omnihal.server.responses import EVENT_STREAM, Allowance, StreamedReply, Write, event, whole_response
from omnihal.server.server import Served
from omnihal.server.speech import synthesis
from omnihal.server.speech.endings import record_ending
from omnihal.server.speech.fields import SpeechFields
from omnihal.server.speech.names import OPENAI_MODELS
from omnihal.server.speech.synthesis import Outcome
from omnihal.server.speech.translation import clip_loader, format_of, translate

MAX_BODY_BYTES = 32 * MIB
_MEDIA_TYPES = [*(format.media_type for format in FORMATS.values()), EVENT_STREAM]

router = APIRouter(route_class=JsonRoute)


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
async def speech(body: SpeechBody, request: Request, server: Served) -> Response:
    service = server.find("speech", body.model, OPENAI_MODELS)
    delivery = _delivery(body, request.headers.get("accept", ""))
    synthesis.check_input(body.input, streamed=delivery != "whole")
    speaker, outcome, media_type = service.speaker, Outcome(), format_of(body).media_type
    sample_rate = body.sample_rate or speaker.sample_rate
    headers = {"X-Sample-Rate": str(sample_rate), "X-Channels": "1", "X-Bit-Depth": "16"}

    async def whole(job: Job) -> bytes:
        call = await translate(body, service, speaker, clip_loader(service, job))
        return await synthesis.whole(body.input, call, job, outcome, Allowance("input"))

    async def streamed(job: Job, write: Write) -> None:
        reason: str | None = "error"
        try:
            call = await translate(body, service, speaker, clip_loader(service, job))
            deliver = write if delivery == "raw" else lambda piece: write(_delta(piece))
            await synthesis.stream(body.input, call, job, outcome, deliver)
            reason = outcome.finish_reason
        except asyncio.CancelledError:
            reason = "cancelled"
            raise
        finally:
            record_ending(request_id(request), reason, outcome)

    if delivery == "whole":
        clip = await service.run(whole, request.receive)
        return whole_response([clip], media_type, headers | _ending_headers(outcome))
    if delivery == "raw":
        return StreamedReply(service, streamed, media_type, headers)
    return StreamedReply(
        service,
        streamed,
        EVENT_STREAM,
        headers,
        ending=lambda: _done(outcome),
        on_error=lambda error: event({"type": "speech.audio.error", "error": error.body()}),
        ends_after_error=False,  # Some clients skip events that they do not know.
    )


def _delivery(body: SpeechBody, accept: str) -> Literal["whole", "raw", "events"]:
    if body.stream_format == "sse":
        return "events"
    if body.stream is False:
        return "whole"
    if body.stream_format is None and EVENT_STREAM in accept.lower():
        return "events"
    return "raw" if body.stream or body.stream_format or body.response_format == "pcm" else "whole"


def _ending_headers(outcome: Outcome) -> dict[str, str]:
    return {
        "X-Finish-Reason": str(outcome.finish_reason),
        "X-Prompt-Tokens": str(outcome.prompt_tokens),
        "X-Completion-Tokens": str(outcome.frames),
    }


def _delta(piece: bytes) -> bytes:
    """As `event`, which would scan all the audio for characters to escape."""
    return b'data: {"type":"speech.audio.delta","audio":"%s"}\n\n' % base64.b64encode(piece)


def _done(outcome: Outcome) -> bytes:
    return event(
        {"type": "speech.audio.done", "usage": outcome.usage(), "finish_reason": outcome.finish_reason}
    )
