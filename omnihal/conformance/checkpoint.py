"""The checks of `omnihal check --model`: a real checkpoint on the device, against the CPU in float32."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from omnihal.conformance.drawing import picture
from omnihal.conformance.models import check_stats, model_dtypes
from omnihal.conformance.reference import Reference, Signal, distance, serve
from omnihal.conformance.transcribing import hearing_requests
from omnihal.models.protocols import Draws, Speaks, Transcribes, Writes
from omnihal.models.protocols.image import ImageOptions
from omnihal.plan import Plan
from omnihal.platforms import Platform
from omnihal.platforms.conformance import Failed, Row, Unsupported
from omnihal.platforms.conformance.check import require
from omnihal.runtime.engine.engine import open_engine
from omnihal.runtime.engine.loaded_model import Job
from omnihal.runtime.errors import NonFiniteLogits
from omnihal.runtime.extra_outputs import OutputOptions
from omnihal.runtime.messages import Output, Request
from omnihal.runtime.settings import Settings

_OF_THE_NORM = {"float32": 0.001, "float16": 0.02, "bfloat16": 0.1}
TOLERANCES = {
    "logprobs": {"float32": 0.002, "float16": 0.1, "bfloat16": 0.5},
    "audio": _OF_THE_NORM,
    "picture": _OF_THE_NORM,
}
_ROUNDINGS = 3
"""A larger error passes if it is at most this many times the CPU's own in the same dtype."""

_CONTEXT = 1024
_TEXTS = ("Describe a ferry crossing in winter.", "Hvor går færgen hen? 渡轮几点开？")
_PICTURE = ImageOptions(size=(256, 256), steps=2, seed=7)
_REMEDY = (
    "Mend the other groups' failures first. Then run this model in this dtype, and turn off one of kernels "
    "('reference'), graphs and overlap at a time to find the path at fault."
)


@cache
def plan_of(model: str) -> Plan:
    """Downloads the checkpoint if it must. Raises for one that omnihal cannot run."""
    return Plan.make(model, Settings(device="cpu", max_batch=len(_TEXTS))).download()


def checkpoint_checks(platform: Platform, model: str) -> Iterator[Row]:
    """They run in turn and after all others, so that the memory holds one copy of the model."""
    for dtype in model_dtypes(platform):
        yield Row(f"checkpoint/{dtype}", partial(_check, model, dtype), _REMEDY, exclusive=True, last=True)


def _check(model: str, dtype: str, platform: Platform) -> str:
    try:
        errors = _errors(model, dtype, platform)
    except (Failed, NonFiniteLogits):
        _rounding_errors(model, dtype)
        raise
    for subject, error in errors.items():
        require(
            error <= TOLERANCES[subject][dtype]
            or error <= _ROUNDINGS * _rounding_errors(model, dtype)[subject],
            f"it is off the CPU's {subject} by {error:.1e}",
        )
    return "it is off the CPU's " + ", ".join(
        f"{subject} by {error:.1e}" for subject, error in errors.items()
    )


@cache
def _rounding_errors(model: str, dtype: str) -> dict[str, float]:
    """What the dtype alone costs this model, in plain PyTorch on the CPU."""
    if dtype == "float32":
        return dict.fromkeys(TOLERANCES, 0)
    try:
        return _errors(model, dtype, Platform())
    except (Failed, NonFiniteLogits):
        raise Unsupported(f"in {dtype} this model goes astray in plain PyTorch on the CPU too") from None


def _errors(model: str, dtype: str, platform: Platform) -> dict[str, float]:
    """A trained model keeps its ids through much harm, which their logprobs show."""
    errors: dict[str, list[float]] = defaultdict(list)
    if references := _references(model):
        with open_engine(platform, _job(model, dtype)) as engine:
            outputs, stats = serve(engine, _requests(model)), engine.stats()
        check_stats(stats, platform)
        for text, output, reference in zip(_TEXTS, outputs, references, strict=True):
            agreed = reference.agreed_outputs(output, TOLERANCES["logprobs"][dtype] / 2, repr(text))
            errors["logprobs"] += [0, *np.abs(_logprobs(output) - _logprobs(reference.output))[:agreed]]
            if reference.output.signal is not None:
                errors["audio"].append(distance(*reference.agreed_audio(output, agreed, repr(text))))
    if isinstance(plan_of(model).processor, Draws):
        expected = _expected_picture(model)
        errors["picture"].append(distance(picture(platform, _job(model, dtype), _PICTURE), expected))
    return {subject: float(np.max(values)) for subject, values in errors.items()}


def _logprobs(output: Output) -> Signal:
    return np.array([entry.logprob for entry in output.extras.logprobs or ()], np.float32)


def _job(model: str, dtype: str) -> Job:
    plan = plan_of(model)
    settings = replace(plan.settings, dtype=dtype, max_context=min(_CONTEXT, plan.max_context))
    return Job(plan.processor.model_config, plan.checkpoint, settings, plan.files)


def _requests(model: str) -> list[Request]:
    plan = plan_of(model)
    processor, context = plan.processor, min(_CONTEXT, plan.max_context)
    if isinstance(processor, Transcribes):
        return [
            replace(each, output_options=OutputOptions(0)) for each in hearing_requests(processor, context)
        ]
    if not isinstance(processor, Writes | Speaks):
        return []
    options: Any = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
    if isinstance(processor, Writes):
        options["max_tokens"] = 24
    else:
        options["max_frames"] = 8
        if encoder := processor.clip_encoder:  # A checkpoint that clones has no voice of its own.
            options["speaker_embedding"] = np.random.default_rng(0).normal(0, 0.2, encoder.width)
    return [processor.request(text, options, context, streamed=False) for text in _TEXTS]


@cache
def _references(model: str) -> list[Reference]:
    return [Reference(_job(model, "float32"), request) for request in _requests(model)]


@cache
def _expected_picture(model: str) -> Signal:
    return picture(Platform(), _job(model, "float32"), _PICTURE)
