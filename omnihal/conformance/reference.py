"""What a model gives on the CPU in float32, and which other samples rounding could excuse."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnihal.models.families import find_checkpoint, open_processor
from omnihal.platforms import Kernel, Platform
from omnihal.platforms.conformance.check import require
from omnihal.platforms.ops.host_kernel import on_host
from omnihal.platforms.ops.sampling import SAMPLE, Draw, adjusted_logits
from omnihal.runtime.engine.engine import Engine, open_engine
from omnihal.runtime.engine.loaded_model import Job
from omnihal.runtime.messages import Failure, Output, Request, Result
from omnihal.runtime.settings import Settings

MAX_CONTEXT = 128
TOLERANCE = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.06}
"""Of a built-in model's picture or 16-bit audio, as a share of the norm of the CPU's."""
Signal = NDArray[np.float32]
_LIKELIEST = 64
"""More than any check's top-k."""


def built_in_job(model: str, dtype: str) -> Job:
    checkpoint = find_checkpoint(model, random_weights=True)
    config = open_processor(checkpoint, random_weights=True).model_config
    settings = Settings(
        dtype=dtype, random_weights=True, max_batch=4, max_context=min(MAX_CONTEXT, config.max_context)
    )
    return Job(config, checkpoint, settings)


def replies_of(engine: Engine) -> Iterator[Result]:
    """Steps the engine until it rests. A failure is raised."""
    while engine.busy:
        for reply in engine.step():
            if isinstance(reply, Failure):
                raise reply.error
            yield reply


def serve(engine: Engine, requests: Sequence[Request]) -> list[Output]:
    """Submits them all before the first step, so that they are batched in the same way at every run."""
    parts: list[list[Output]] = [[] for _ in requests]
    for id, request in enumerate(requests):
        engine.submit(id, request)
    for reply in replies_of(engine):
        assert isinstance(reply, Output)
        parts[reply.id].append(reply)
    return [Output.join(each) for each in parts]


def distance(actual: Signal, expected: Signal) -> float:
    """As a share of the expected norm."""
    return float(np.linalg.norm(actual - expected)) / max(float(np.linalg.norm(expected)), 1e-9)


def require_near(actual: Signal, expected: Signal, tolerance: float, subject: str) -> None:
    error = distance(actual, expected)
    require(error <= tolerance, f"{subject} is off the CPU's by {error:.1e} of its norm")


def could_sample(id: int, slack: float, logits: Tensor, draw: Draw, codebook: int, *rest: Any) -> bool:
    """Whether the reference sampler gives `id` for some row of logits, each within `slack` of these.

    Top-k and top-p cut by all the logits, so rounding may let `id` in or shut its rival out though neither
    one's own logit moves.
    """

    def sampled(moves: Tensor) -> int:
        return int(SAMPLE.reference(*on_host((logits + slack * moves, draw, codebook, *rest))))

    if not 0 <= id < logits.shape[1]:
        return False
    scores = adjusted_logits(*on_host((logits, draw, *rest)))[0]
    # A cut moves furthest when the logits above some edge all go one way, and the others the other way.
    edges = scores.topk(min(_LIKELIEST, len(scores))).values
    for moves in (torch.where(scores >= edge, way, -way) for edge in edges for way in (-1, 1)):
        moves[id] = 1
        while (winner := sampled(moves)) != id and moves[winner] != -1:
            moves[winner] = -1
        if winner == id:
            return True
    return False


class _Recorder(Platform):
    """The CPU, with a sampler that keeps the arguments of each call by output index and codebook."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[tuple[int, int], tuple[Any, ...]] = {}

    def kernels(self, op: str) -> Sequence[Kernel]:
        return (Kernel("recorder", self._sample),) if op == SAMPLE.name else ()

    def _sample(self, logits: Tensor, draw: Draw, codebook: int, *rest: Any) -> Tensor:
        self.calls[int(draw.step[0]), codebook] = on_host((logits, draw, codebook, *rest))
        return SAMPLE.reference(logits, draw, codebook, *rest)


class Reference:
    """One request, served alone and whole with plain PyTorch."""

    def __init__(self, job: Job, request: Request) -> None:
        self._recorder = _Recorder()
        with open_engine(self._recorder, job) as engine:
            (self.output,) = serve(engine, [replace(request, streamed=False)])

    def agreed_outputs(self, output: Output, slack: float, subject: str) -> int:
        """The ids must be the CPU's up to the first near-tie that goes the other way, and are free after."""
        expected = self.output.ids
        require(output.ids.shape == expected.shape, f"{subject} gives ids of shape {output.ids.shape}")
        # A model's own notes may follow the ids that it samples.
        sampled = next(codebook for codebook in count() if (0, codebook) not in self._recorder.calls)
        for index, codebook in np.argwhere((output.ids != expected)[:, :sampled])[:1].tolist():
            id, wanted = int(output.ids[index, codebook]), expected[index, codebook]
            require(
                could_sample(id, slack, *self._recorder.calls[index, codebook]),
                f"{subject} gives {id} as id {codebook} of output {index}; the CPU clearly prefers {wanted}",
            )
            return int(index)
        return len(expected)

    def agreed_audio(self, output: Output, outputs: int, subject: str) -> tuple[Signal, Signal]:
        """The audio of the first `outputs`, and then the CPU's. Both are empty for text."""
        audio, expected = (
            np.zeros(0, np.float32) if o.signal is None else o.signal for o in (output, self.output)
        )
        require(audio.shape == expected.shape, f"{subject} gives {len(audio)} samples of audio")
        require(np.isfinite(audio).all(), f"the audio of {subject} holds NaN or infinity")
        samples = outputs * len(audio) // len(output.ids)
        return audio[:samples], expected[:samples]
