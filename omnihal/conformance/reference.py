"""What a built-in model gives on the CPU in float32, and which other draws rounding could excuse."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from omnihal.models.families import find_checkpoint, open_front_end
from omnihal.platforms import Kernel, Platform
from omnihal.platforms.ops.host_kernel import on_host
from omnihal.platforms.ops.sampling import SAMPLE, Draw
from omnihal.runtime.engine import Engine, open_engine
from omnihal.runtime.loaded_model import Job
from omnihal.runtime.messages import Failure, Output, Request, Result
from omnihal.runtime.settings import Settings

MAX_CONTEXT = 128


def built_in_job(model: str, dtype: str) -> Job:
    checkpoint = find_checkpoint(model, random_weights=True)
    settings = Settings(dtype=dtype, random_weights=True, max_batch=4, max_context=MAX_CONTEXT)
    return Job(open_front_end(checkpoint, random_weights=True).blueprint, checkpoint, settings)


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


class _Recorder(Platform):
    """The CPU, with a sampler that keeps the arguments of each draw by output index and codebook."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: dict[tuple[int, int], tuple[Any, ...]] = {}

    def kernels(self, op: str) -> Sequence[Kernel]:
        return (Kernel("recorder", self._sample),) if op == SAMPLE.name else ()

    def _sample(self, logits: Tensor, draw: Draw, codebook: int, *rest: Any) -> Tensor:
        self.draws[int(draw.step[0]), codebook] = on_host((logits, draw, codebook, *rest))
        return SAMPLE.reference(logits, draw, codebook, *rest)


class Reference:
    """One request, served alone and whole with plain PyTorch."""

    def __init__(self, model: str, request: Request) -> None:
        self._recorder = _Recorder()
        with open_engine(self._recorder, built_in_job(model, "float32")) as engine:
            (self.output,) = serve(engine, [replace(request, streamed=False)])

    def nearly_draws(self, index: int, codebook: int, id: int, slack: float) -> bool:
        """Whether the CPU would draw `id` there, if its logit and the winner's each moved by `slack`."""
        logits, *rest = on_host(self._recorder.draws[index, codebook])
        if not 0 <= id < logits.shape[1]:
            return False
        logits[0, id] += slack
        logits[0, self.output.ids[index, codebook]] -= slack
        return int(SAMPLE.reference(logits, *rest)) == id
