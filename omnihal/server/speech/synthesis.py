"""Speaks a text as encoded bytes."""

import io
from collections.abc import AsyncIterable
from dataclasses import dataclass

from omnihal.audio.encoding import StreamEncoder, open_encoder
from omnihal.audio.resampling import Resampler
from omnihal.runtime import checks
from omnihal.runtime.messages import FinishReason
from omnihal.runtime.worker.caller import LoopCaller
from omnihal.runtime.worker.pools import Pool, offload
from omnihal.server.errors import ApiError
from omnihal.server.job import Job
from omnihal.server.responses import Allowance, Write
from omnihal.server.service import Service
from omnihal.server.speech.fields import SpeechFields
from omnihal.server.speech.translation import Call, clip_loader, translate
from omnihal.speech.results import SpeechChunk

MAX_WHOLE_CHARACTERS = 30_000
MAX_STREAMED_CHARACTERS = 1_000_000


@dataclass
class Outcome:
    """Filled in as the speech is made."""

    prompt_tokens: int = 0
    frames: int = 0
    characters: int = 0
    finish_reason: FinishReason | None = None

    def note(self, chunk: SpeechChunk) -> None:
        self.frames += len(chunk.codes)
        self.prompt_tokens, self.characters = chunk.prompt_tokens, chunk.characters
        self.finish_reason = chunk.finish_reason

    def usage(self) -> dict[str, int]:
        total = self.prompt_tokens + self.frames
        return {"input_tokens": self.prompt_tokens, "output_tokens": self.frames, "total_tokens": total}


def check_input(text: str, streamed: bool) -> None:
    most = MAX_STREAMED_CHARACTERS if streamed else MAX_WHOLE_CHARACTERS
    if len(text) > most:
        way_out = "split it" if streamed else f"a stream takes {MAX_STREAMED_CHARACTERS}"
        message = f"input has {len(text)} characters, and the most is {most}; {way_out}"
        raise ApiError(413, message, param="input", code="too_large")
    if not checks.text("input", text).strip():
        raise ApiError(400, "input is empty; send the text to speak", param="input")


async def check_session(fields: SpeechFields, service: Service) -> Call:
    """Checks a socket's settings as a request would, before the socket has any text."""
    speaker = service.speaker

    async def check(job: Job) -> Call:
        call = await translate(fields, service, speaker, clip_loader(service, job))
        (await speaker.stream([], call.options, LoopCaller())).close()
        return call

    return await service.run(check)


async def whole(
    text: str | AsyncIterable[str], call: Call, job: Job, outcome: Outcome, allowance: Allowance
) -> bytes:
    """Encodes each part as it comes, so that only the encoded clip is held."""
    file = io.BytesIO()

    def encode(chunk: SpeechChunk) -> int:
        before, last = file.tell(), chunk.finish_reason is not None
        encoder.add(resampler.add(chunk.audio, last))
        return file.tell() - before

    with await call.speaker.stream(text, call.options, LoopCaller(), streamed=False) as chunks:
        resampler = await offload(_pool(call), Resampler, call.speaker.sample_rate, call.sample_rate)
        encoder = await offload(_pool(call), open_encoder, file, call.format, call.sample_rate)
        async for chunk in chunks:
            job.output()
            outcome.note(chunk)
            allowance.take(await offload("outputs", encode, chunk))
    await offload(_pool(call), encoder.finish)
    return file.getvalue()


async def stream(
    text: str | AsyncIterable[str], call: Call, job: Job, outcome: Outcome, write: Write
) -> None:
    """Writes the encoded audio as it is made, in pieces of which none is empty."""
    pool, piece = _pool(call), b""

    def encode(chunk: SpeechChunk) -> bytes:
        last = chunk.finish_reason is not None
        return encoder.add(resampler.add(chunk.audio, last)) + (encoder.finish() if last else b"")

    with await call.speaker.stream(text, call.options, LoopCaller()) as chunks:
        resampler = await offload(pool, Resampler, call.speaker.sample_rate, call.sample_rate)
        encoder = await offload(pool, StreamEncoder, call.format.name, call.sample_rate)
        async for chunk in chunks:
            job.output(len(chunk.audio) / chunk.sample_rate if isinstance(text, str) else None)
            outcome.note(chunk)
            piece += await offload(pool, encode, chunk)
            if piece and (outcome.frames >= call.first_frames or chunk.finish_reason):
                await write(piece)
                piece = b""


def _pool(call: Call) -> Pool | None:
    """Plain samples at the model's own rate take less time than handing them to a thread would."""
    return "outputs" if call.format.codec or call.sample_rate != call.speaker.sample_rate else None
