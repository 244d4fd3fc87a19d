"""Speaks a text as encoded bytes. `whole` and `streamed` block, so they run as a job's work."""

import io
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

from omnihal.audio.encoding import StreamEncoder, open_encoder
from omnihal.audio.resampling import Resampler
from omnihal.audio.samples import Audio
from omnihal.runtime import checks
from omnihal.runtime.messages import FinishReason
from omnihal.server.errors import ApiError
from omnihal.server.job import Run
from omnihal.server.responses import Allowance
from omnihal.server.service import Service
from omnihal.server.speech.fields import SpeechFields
from omnihal.server.speech.translation import Call, clip_loader, translate

MAX_WHOLE_CHARACTERS = 30_000
MAX_STREAMED_CHARACTERS = 1_000_000


@dataclass
class Outcome:
    """Filled in as the speech is made."""

    sample_rate: int = 0
    prompt_tokens: int = 0
    frames: int = 0
    characters: int = 0
    finish_reason: FinishReason | None = None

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
    """A socket's settings are judged before it has any text."""
    speaker = service.speaker

    def check(run: Run) -> Iterator[Call]:
        call = translate(fields, service, speaker, clip_loader(service, run))
        speaker.stream([], call.options, streamed=True).close()
        yield call

    with service.start(check) as job:
        (call,) = [each async for each in job]
    return call


def whole(text: str | Iterable[str], call: Call, run: Run, outcome: Outcome, allowance: Allowance) -> bytes:
    """Encodes each part as it comes, so that only the encoded clip is held."""
    file = io.BytesIO()
    encoder = open_encoder(file, call.format, call.sample_rate)
    for audio in _audio(text, call, run, outcome, streamed=False):
        before = file.tell()
        encoder.add(audio)
        allowance.take(file.tell() - before)
    encoder.finish()
    return file.getvalue()


def streamed(text: str | Iterable[str], call: Call, run: Run, outcome: Outcome) -> Iterator[bytes]:
    """No piece is empty."""
    encoder, piece = StreamEncoder(call.format.name, call.sample_rate), b""
    for audio in _audio(text, call, run, outcome, streamed=True):
        piece += encoder.add(audio)
        if piece and outcome.frames >= call.first_frames:
            yield piece
            piece = b""
    if piece := piece + encoder.finish():
        yield piece


def _audio(
    text: str | Iterable[str], call: Call, run: Run, outcome: Outcome, streamed: bool
) -> Iterator[Audio]:
    speaker = call.speaker
    resampler = Resampler(speaker.sample_rate, call.sample_rate)
    outcome.sample_rate = call.sample_rate
    paced = streamed and isinstance(text, str)
    with closing(speaker.stream(text, call.options, streamed, run.cancellation)) as chunks:
        for chunk in chunks:
            run.output(len(chunk.audio) / chunk.sample_rate if paced else None)
            outcome.frames += len(chunk.codes)
            outcome.prompt_tokens, outcome.characters = chunk.prompt_tokens, chunk.characters
            outcome.finish_reason = chunk.finish_reason
            yield resampler.add(chunk.audio, last=chunk.finish_reason is not None)
