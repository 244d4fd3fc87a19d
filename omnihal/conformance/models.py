"""Rows that run the small built-in models on the device, against the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

import omnihal
from omnihal.conformance.cloning import CLONING_ROW
from omnihal.conformance.drawing import drawing_rows
from omnihal.conformance.reference import MAX_CONTEXT, Reference, built_in_job, serve
from omnihal.conformance.results import Target
from omnihal.models.families import open_front_end
from omnihal.platforms import Platform
from omnihal.platforms.conformance import Row
from omnihal.platforms.conformance.row import require
from omnihal.platforms.ops.selection import dtype_name
from omnihal.runtime.engine import open_engine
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
        front_end = open_front_end(built_in_job(self.model, "float32").checkpoint, random_weights=True)
        options: Any = call.options
        return front_end.request(call.prompt, options, MAX_CONTEXT, streamed=False)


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
    return list(dict.fromkeys(["float32", dtype_name(platform.info.default_dtype)]))


def model_rows(platform: Platform, target: Target) -> Iterator[Row]:
    default = model_dtypes(platform)[-1]
    yield CLONING_ROW
    yield from drawing_rows(model_dtypes(platform), _REMEDY)
    for kind, subject in SUBJECTS.items():
        greedy, sampled = subject.greedy, subject.sampled
        checks = {
            "float32/alone": partial(_served, subject, "float32", [[greedy], [sampled]]),
            "float32/batch": partial(_served, subject, "float32", [[greedy, sampled, subject.short]]),
            "float32/streamed": partial(_streamed, subject, target),
        }
        checks.setdefault(f"{default}/alone", partial(_served, subject, default, [[greedy], [sampled]]))
        yield from (Row(f"model/{kind}/{name}", check, _REMEDY) for name, check in checks.items())


@cache
def _reference(subject: Subject, call: Call) -> Reference:
    return Reference(subject.model, subject.request(call))


def _served(subject: Subject, dtype: str, batches: Sequence[Sequence[Call]], platform: Platform) -> None:
    with open_engine(platform, built_in_job(subject.model, dtype)) as engine:
        outputs = [output for batch in batches for output in serve(engine, [*map(subject.request, batch)])]
        stats = engine.stats()
    _check_stats(stats, platform)
    for call, output in zip((call for batch in batches for call in batch), outputs, strict=True):
        compare(output, _reference(subject, call), dtype, repr(call.prompt))


def _streamed(subject: Subject, target: Target, platform: Platform) -> None:
    """Goes through `omnihal.load`, whose engine has a thread of its own."""
    call, request = subject.sampled, subject.request(subject.sampled)
    settings = vars(built_in_job(subject.model, "float32").settings) | vars(target) | {"worker": "thread"}
    with omnihal.load(subject.model, **settings) as model:
        if request.decode:
            speech = model.stream_speech(call.prompt, **call.options)
            parts = [Output(0, chunk.codes, chunk.audio) for chunk in speech]
        else:
            text = model.stream_text(call.prompt, **call.options)
            parts = [Output(0, np.array(chunk.token_ids)[:, None]) for chunk in text]
        stats = model.stats()
    _check_stats(stats, platform)
    require(len(parts) > 1, "the stream came in one piece")
    compare(Output.join(parts), _reference(subject, call), "float32", repr(call.prompt))


def _check_stats(stats: Stats, platform: Platform) -> None:
    require(not stats.fallbacks, f"it falls back from {''.join(stats.fallbacks[:1])}")
    require(stats.free_pages == stats.total_pages, "an idle engine does not have all its pages back")
    if platform.info.graphs:
        require(stats.graph_replays, "no graph was replayed")
        require(not stats.eager_decode_steps, f"{stats.eager_decode_steps} decode steps ran with no graph")


def compare(output: Output, reference: Reference, dtype: str, subject: str) -> None:
    """The ids must be the CPU's up to the first near-tie that goes the other way, and are free after."""
    expected = reference.output
    require(output.ids.shape == expected.ids.shape, f"{subject} gives ids of shape {output.ids.shape}")
    agreed = len(expected.ids)
    for index, codebook in np.argwhere(output.ids != expected.ids)[:1].tolist():
        id, wanted = int(output.ids[index, codebook]), expected.ids[index, codebook]
        require(
            reference.nearly_draws(index, codebook, id, LOGIT_SLACK[dtype]),
            f"{subject} gives {id} as id {codebook} of output {index}; the CPU clearly prefers {wanted}",
        )
        agreed = index
    if expected.signal is None:
        return
    audio = np.zeros(0, np.float32) if output.signal is None else output.signal
    require(audio.shape == expected.signal.shape, f"{subject} gives {len(audio)} samples of audio")
    require(np.isfinite(audio).all(), f"the audio of {subject} holds NaN or infinity")
    if dtype == "float32":
        samples = agreed * len(audio) // len(expected.ids)
        error = np.abs(audio - expected.signal)[:samples].max(initial=0)
        require(error <= AUDIO_TOLERANCE, f"the audio of {subject} is off the CPU's by {error:.1e}")
