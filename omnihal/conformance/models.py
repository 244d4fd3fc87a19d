"""Checks that run the small built-in models on the device, against the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

import omnihal
from omnihal.conformance.cloning import CLONING_CHECK
from omnihal.conformance.drawing import drawing_checks
from omnihal.conformance.reference import MAX_CONTEXT, TOLERANCE, Reference, built_in_job, require_near, serve
from omnihal.conformance.results import Target
from omnihal.conformance.transcribing import hearing_requests
from omnihal.models.families import open_processor
from omnihal.models.protocols import Speaks, Writes, as_transcriber
from omnihal.platforms import Platform
from omnihal.platforms.conformance import Row
from omnihal.platforms.conformance.check import require
from omnihal.platforms.ops.selection import dtype_name
from omnihal.runtime.engine.engine import open_engine
from omnihal.runtime.messages import Output, Request, Stats

LOGIT_SLACK = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.05}
"""How far rounding may move a logit. These models' logits have a deviation of about 0.6."""
AUDIO_TOLERANCE = 2e-4
"""In float32, for audio with a deviation of about 0.06."""

_REMEDY = (
    "Mend the other groups' failures first. Then run this model with random_weights=True, and turn off one "
    "of kernels ('reference'), graphs and overlap at a time to find the path at fault."
)


@dataclass(frozen=True, eq=False)
class Call:
    prompt: str
    options: dict[str, Any]


@dataclass(frozen=True)
class Subject:
    model: str
    greedy: Call
    sampled: Call
    short: Call
    """It ends first, so that a batch shrinks as it runs."""

    def request(self, call: Call) -> Request:
        processor = open_processor(built_in_job(self.model, "float32").checkpoint, random_weights=True)
        assert isinstance(processor, Writes | Speaks)
        options: Any = call.options
        return processor.request(call.prompt, options, MAX_CONTEXT, streamed=False)


_GREEDY = {"temperature": 0, "ignore_eos": True}
_SAMPLED = {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "ignore_eos": True}

# Each byte is a token. The text outgrows a context bucket, and the speech the codec's window.
SUBJECTS = {
    "text": Subject(
        "tiny-text",
        Call("The ferry leaves at nine, and it is back again by five.", _GREEDY | {"max_tokens": 20}),
        Call("Tickets are sold on board, for cash or card.", _SAMPLED | {"seed": 7, "max_tokens": 24}),
        Call("Bicycles travel free on the lower deck.", _SAMPLED | {"seed": 8, "max_tokens": 6}),
    ),
    "speech": Subject(
        "tiny-speech",
        Call("All aboard.", _GREEDY | {"max_frames": 6}),
        Call("Mind the gap.", _SAMPLED | {"seed": 7, "max_frames": 6}),
        Call("Land ahead!", _SAMPLED | {"seed": 8, "max_frames": 3}),
    ),
}


def model_dtypes(platform: Platform) -> list[str]:
    return [dtype_name(dtype) for dtype in platform.info.dtypes]


def model_checks(platform: Platform, target: Target) -> Iterator[Row]:
    yield CLONING_CHECK
    yield Row("model/transcription/float32/batch", _transcribed, _REMEDY)
    yield from drawing_checks(model_dtypes(platform), _REMEDY)
    for kind, subject in SUBJECTS.items():
        alone = [[subject.greedy], [subject.sampled]]
        batch = [[subject.greedy, subject.sampled, subject.short]]
        for dtype in model_dtypes(platform):
            yield Row(f"model/{kind}/{dtype}/alone", partial(_served, subject, dtype, alone), _REMEDY)
            yield Row(f"model/{kind}/{dtype}/batch", partial(_served, subject, dtype, batch), _REMEDY)
        yield Row(f"model/{kind}/float32/streamed", partial(_streamed, subject, target), _REMEDY)


@cache
def _reference(subject: Subject, call: Call) -> Reference:
    return Reference(built_in_job(subject.model, "float32"), subject.request(call))


def _served(subject: Subject, dtype: str, batches: Sequence[Sequence[Call]], platform: Platform) -> None:
    with open_engine(platform, built_in_job(subject.model, dtype)) as engine:
        outputs = [output for batch in batches for output in serve(engine, [*map(subject.request, batch)])]
        stats = engine.stats()
    check_stats(stats, platform)
    for call, output in zip((call for batch in batches for call in batch), outputs, strict=True):
        compare(output, _reference(subject, call), dtype, repr(call.prompt))


def _transcribed(platform: Platform) -> None:
    job = built_in_job("tiny-whisper", "float32")
    processor = as_transcriber(open_processor(job.checkpoint, random_weights=True))
    requests = hearing_requests(processor, job.model_config.max_context)
    with open_engine(platform, job) as engine:
        outputs, stats = serve(engine, requests), engine.stats()
    check_stats(stats, platform)
    for request, output in zip(requests, outputs, strict=True):
        compare(output, Reference(job, request), "float32", "a recording")


def _streamed(subject: Subject, target: Target, platform: Platform) -> None:
    """Goes through `omnihal.load`, whose engine has a thread of its own."""
    call, request = subject.sampled, subject.request(subject.sampled)
    settings = vars(built_in_job(subject.model, "float32").settings) | {"worker": "thread"}
    settings |= {"device": target.device, "simulate": target.simulate}
    with omnihal.load(subject.model, **settings) as model:
        if request.decode:
            speech = model.stream_speech(call.prompt, **call.options)
            parts = [Output(0, chunk.codes, chunk.audio) for chunk in speech]
        else:
            text = model.stream_text(call.prompt, **call.options)
            parts = [Output(0, np.array(chunk.token_ids)[:, None]) for chunk in text]
        stats = model.stats()
    check_stats(stats, platform)
    require(len(parts) > 1, "the stream came in one piece")
    compare(Output.join(parts), _reference(subject, call), "float32", repr(call.prompt))


def check_stats(stats: Stats, platform: Platform) -> None:
    require(not stats.fallbacks, f"it falls back from {''.join(stats.fallbacks[:1])}")
    require(stats.free_pages == stats.total_pages, "an idle engine does not have all its pages back")
    if platform.info.graphs:
        require(stats.graph_replays, "no graph was replayed")
        require(not stats.eager_decode_steps, f"{stats.eager_decode_steps} decode steps ran with no graph")


def compare(output: Output, reference: Reference, dtype: str, subject: str) -> None:
    agreed = reference.agreed_outputs(output, LOGIT_SLACK[dtype], subject)
    audio, expected = reference.agreed_audio(output, agreed, subject)
    if dtype == "float32":
        error = np.abs(audio - expected).max(initial=0)
        require(error <= AUDIO_TOLERANCE, f"the audio of {subject} is off the CPU's by {error:.1e}")
    else:
        require_near(audio, expected, TOLERANCE[dtype], f"the audio of {subject}")
