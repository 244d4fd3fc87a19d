"""The diffusion stage: has the autoregressive stage compute each prefix, and denoises over their pages."""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnihal.runtime.diffusion_request import DiffusionRequest, Progress
from omnihal.runtime.errors import EngineError, InvalidRequest
from omnihal.runtime.execution.snapshot_ring import Place, StagingBuffers, StepOutput
from omnihal.runtime.messages import Failure, Output, Request
from omnihal.runtime.stages.autoregressive.sequence import KVReservation
from omnihal.runtime.stages.autoregressive.stage import AutoregressiveStage
from omnihal.runtime.stages.diffusion.steps import Branch, Denoising, DiffusionSteps
from omnihal.runtime.stages.stage import Batch, Downloads, Need
from omnihal.runtime.tokens import Tokens


@dataclass(eq=False)
class _Picture:
    id: int
    request: DiffusionRequest
    prefixes: list[Tokens]
    thought: list[int] = field(default_factory=list)
    reservations: list[KVReservation] = field(default_factory=list)
    """One for each prefix that has been begun."""
    branches: list[Branch] = field(default_factory=list)
    """One for each prefix that is ready."""
    noise: Future[NDArray[np.float32]] | None = None
    sample: Tensor | None = None
    launched: int = 0
    """Denoising steps."""

    @property
    def cache_scope(self) -> bytes | None:
        """It reuses only its own thought's pages. Others' rounding would make a seed's pixels vary."""
        return b"picture %d" % self.id if self.request.thought else None

    @property
    def is_ready(self) -> bool:
        return len(self.branches) == len(self.prefixes) and self.launched < len(self.request.steps)


def _noise(shape: tuple[int, ...], seed: int) -> NDArray[np.float32]:
    """From the host's generator, so that a seed means the same on every device."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").numpy()


class DiffusionStage:
    """Requests think side by side, and then queue. A large picture runs alone, since it fills a device.

    Small ones of one size run together, as far as half of the pool holds them all. So those that hold pages
    can always get the rest, and no two wait for each other. A queued one's thought lies in the prefix cache.
    """

    def __init__(self, steps: DiffusionSteps, generator: AutoregressiveStage) -> None:
        self.steps, self.generator = steps, generator
        self._pictures: dict[int, _Picture] = {}
        self._queue: deque[_Picture] = deque()
        self._running: list[_Picture] = []
        self._noise_maker = ThreadPoolExecutor(1, "omnihal noise")  # It works while the prefixes run.

    def __contains__(self, id: int) -> bool:
        return id in self._pictures

    @property
    def is_empty(self) -> bool:
        return not (self._pictures or self._queue or self._running)

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def add(self, id: int, request: DiffusionRequest) -> None:
        """The pool must be able to hold every prefix with the sample's tokens after it, all at once."""
        needed = self.steps.least_bytes(request)
        if needed > (spare := self.generator.scheduler.limits.spare_bytes):
            raise InvalidRequest(
                f"this size needs at least {needed / 2**20:.0f} MiB, and the device has {spare / 2**20:.0f} "
                "MiB beside the weights and the KV pool; ask for a smaller one, or lower kv_tokens"
            )
        picture = self._pictures[id] = _Picture(id, request, list(request.prefixes))
        if thought := request.thought:
            thinking = Request(
                picture.prefixes[0], thought.max_outputs, stop_ids=thought.stop_ids, streamed=True
            )
            self.generator.add(id, thinking, picture.cache_scope)
        else:
            self._enqueue(picture)

    def remove(self, id: int) -> None:
        if (picture := self._pictures.pop(id, None)) is None:
            return
        if picture in self._queue:
            self._queue.remove(picture)
        elif picture in self._running:
            self._running.remove(picture)
            picture.sample = None
            if picture.noise:
                picture.noise.cancel()
            for reservation in picture.reservations:  # A step in flight precedes the pages' next use.
                self.generator.scheduler.pool.release(reservation.pages)
        self._start_queued()

    def feed(self, output: Output) -> list[Progress]:
        """Takes an output of the stage before: part of a thought, or word that a prefix is ready."""
        picture = self._pictures[output.id]
        if not picture.reservations:
            self._think(picture, output)
            return [Progress(picture.id, "think", ids=output.ids[:, 0].tolist())]
        prefix, positions = picture.prefixes[len(picture.branches)], picture.request.positions.copy()
        positions[:, 0] += prefix.next_position
        picture.branches.append(Branch(picture.reservations[-1].pages, len(prefix), positions))
        if len(picture.branches) == len(picture.prefixes):
            return [Progress(picture.id, "prefill")]
        self._begin_prefix(picture)
        return []

    def schedule(self) -> list[Batch]:
        ready = [picture for picture in self._running if picture.is_ready]
        return [_DenoisingBatch(self, ready)] if ready else []

    def _think(self, picture: _Picture, output: Output) -> None:
        thought = picture.request.thought
        assert thought is not None
        picture.thought += output.ids[:, 0].tolist()
        if output.finish_reason:
            picture.prefixes[0] = thought.after(picture.prefixes[0], picture.thought)
            self._enqueue(picture)

    def _enqueue(self, picture: _Picture) -> None:
        self._queue.append(picture)
        self._start_queued()

    def _start_queued(self) -> None:
        while self._queue and (not self._running or self._fit_together([*self._running, self._queue[0]])):
            picture = self._queue.popleft()
            self._running.append(picture)
            with suppress(RuntimeError):  # An executor takes no work once the main thread has ended.
                picture.noise = self._noise_maker.submit(_noise, picture.request.shape, picture.request.seed)
            self._begin_prefix(picture)

    def _fit_together(self, pictures: list[_Picture]) -> bool:
        limits, requests = self.generator.scheduler.limits, [picture.request for picture in pictures]
        tokens, branches = requests[0].tokens, sum(request.most_branches for request in requests)
        pages = sum(limits.pages_for(len(prefix) + tokens) for each in pictures for prefix in each.prefixes)
        return (
            all(request.shape == requests[0].shape for request in requests)
            and branches <= min(limits.batched_picture_tokens // tokens, limits.max_batch)
            and pages <= limits.pages // 2
            and sum(map(self.steps.least_bytes, requests)) <= limits.spare_bytes // 2
        )

    def _begin_prefix(self, picture: _Picture) -> None:
        # Its one output is dropped, but its finite logits validate the pages.
        request = Request(picture.prefixes[len(picture.reservations)], 1, kv=picture.request.kv)
        picture.request = replace(picture.request, kv=None)
        # Admit a later branch first: the picture holds KV pages until all its branches have run.
        if picture.reservations:
            request = replace(request, slack=-math.inf)
        picture.reservations.append(KVReservation(picture.request.tokens))
        self.generator.add(picture.id, request, picture.cache_scope, picture.reservations[-1])


class _DenoisingBatch(Batch):
    need = Need.LENGTHY

    def __init__(self, stage: DiffusionStage, pictures: list[_Picture]) -> None:
        self._stage, self._pictures, self.ids = stage, pictures, [picture.id for picture in pictures]
        self._step_numbers = [picture.launched + 1 for picture in pictures]
        self._shown: dict[int, Tensor] = {}  # By request: a preview, or the result.

    def launch(self, staging: StagingBuffers) -> None:
        with self._stage.generator.lockstep.together("a denoising step"):
            results = self._stage.steps.run(staging, [self._part(p, staging) for p in self._pictures])
        for picture, (sample, preview) in zip(self._pictures, results, strict=True):
            picture.sample, picture.launched = sample, picture.launched + 1
            if (shown := preview if picture.is_ready else sample) is not None:
                self._shown[picture.id] = shown

    def finish(self, staging: StagingBuffers) -> None:
        with self._stage.generator.lockstep.together("a denoising step's results"):
            outputs = [StepOutput(torch.stack([*self._shown.values()]), "request")] if self._shown else []
            staging.seal(outputs, [Place(index) for index in range(len(self._shown))])

    def resolve(self, downloads: Downloads) -> list[Progress | Failure]:
        samples = {id: sample for id, (sample,) in zip(self._shown, downloads, strict=True)}
        replies: list[Progress | Failure] = []
        for picture, step in zip(self._pictures, self._step_numbers, strict=True):
            if picture.sample is None:  # It has been removed.
                continue
            sample, done = samples.get(picture.id), step == len(picture.request.steps)
            if sample is None or np.isfinite(sample).all():
                replies.append(Progress(picture.id, "denoise", step, sample=sample, done=done))
            else:
                error = EngineError("the result has NaN or infinite values; try dtype bfloat16 or float32")
                replies.append(Failure(picture.id, error))
        return replies

    @staticmethod
    def _part(picture: _Picture, staging: StagingBuffers) -> Denoising:
        request = picture.request
        if picture.sample is None:
            noise = picture.noise.result() if picture.noise else _noise(request.shape, request.seed)
            picture.sample, picture.noise = staging.send(noise) * request.noise_scale, None
        return Denoising(picture.sample, request.steps[picture.launched], picture.branches)
