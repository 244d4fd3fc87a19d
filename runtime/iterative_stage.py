"""The iterative stage: has the stage before make each prefix, and refines a sample over their pages."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnihal.runtime.errors import EngineError, InvalidRequest
from omnihal.runtime.generation import Loan
from omnihal.runtime.generator_stage import GeneratorStage
from omnihal.runtime.iterative_steps import Branch, IterativeSteps
from omnihal.runtime.lockstep import Lockstep
from omnihal.runtime.messages import Failure, Output, Request
from omnihal.runtime.refinement import Progress, Refinement
from omnihal.runtime.rows import Ints, Rows
from omnihal.runtime.snapshot_ring import Lease, Place, StepOutput
from omnihal.runtime.stage import Offer, Resolve


@dataclass(eq=False)
class _Job:
    id: int
    request: Refinement
    prefixes: list[Rows]
    thought: list[Ints] = field(default_factory=list)
    loans: list[Loan] = field(default_factory=list)
    """One for each prefix that has been begun."""
    branches: list[Branch] = field(default_factory=list)
    """One for each prefix that is ready."""
    noise: Future[NDArray[np.float32]] | None = None
    sample: Tensor | None = None
    launched: int = 0


def _noise(shape: tuple[int, ...], seed: int) -> NDArray[np.float32]:
    """From the host's generator, so that a seed means the same on every device."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").numpy()


class IterativeStage:
    """Requests think side by side, and are then refined one at a time, since one fills a device.

    Only that one holds pages while it waits for more, so no two can wait for each other. The rest leave
    their thoughts in the prefix cache, and each waits for its first pages in turn with other work.
    """

    def __init__(self, steps: IterativeSteps, generator: GeneratorStage, lockstep: Lockstep) -> None:
        self.steps, self._generator, self._lockstep = steps, generator, lockstep
        self.jobs: dict[int, _Job] = {}
        self._queue: deque[_Job] = deque()
        self._noise_maker = ThreadPoolExecutor(1, "omnihal noise")  # It draws while the prefixes run.

    @property
    def waiting(self) -> int:
        return max(len(self._queue) - 1, 0)

    def add(self, id: int, request: Refinement) -> None:
        """The pool must be able to hold every prefix with the sample's rows after it, all at once."""
        needed = self.steps.least_bytes(request)
        if needed > (spare := self._generator.scheduler.limits.spare_bytes):
            raise InvalidRequest(
                f"this size needs at least {needed / 2**20:.0f} MiB, and the device has {spare / 2**20:.0f} "
                "MiB beside the weights and the KV pool; ask for a smaller one, or lower kv_tokens"
            )
        job = self.jobs[id] = _Job(id, request, list(request.prefixes))
        if thought := request.thought:
            thinking = Request(job.prefixes[0], thought.max_outputs, stop_ids=thought.stop_ids)
            self._generator.add(id, thinking, hands_on=True)
        else:
            self._enqueue(job)

    def remove(self, id: int) -> None:
        job = self.jobs.pop(id, None)
        if job is None or job not in self._queue:
            return
        self._queue.remove(job)
        job.sample = None
        if job.noise:
            job.noise.cancel()
        for loan in job.loans:  # A step in flight precedes the pages' next use on the device.
            self._generator.scheduler.pool.release(loan.pages)
        if job.loans and self._queue:
            self._begin_prefix(self._queue[0])

    def feed(self, output: Output) -> list[Progress]:
        """Takes an output of the stage before: part of a thought, or word that a prefix is ready."""
        job = self.jobs[output.id]
        if not job.loans:
            self._think(job, output)
            return [Progress(job.id, "think", ids=output.ids[:, 0].tolist())]
        prefix, positions = job.prefixes[len(job.branches)], job.request.positions.copy()
        positions[:, 0] += prefix.next_position
        job.branches.append(Branch(job.loans[-1].pages, len(prefix), positions))
        if len(job.branches) == len(job.prefixes):
            return [Progress(job.id, "prefill")]
        self._begin_prefix(job)
        return []

    def offers(self) -> list[Offer]:
        job = self._queue[0] if self._queue else None
        if job is None or len(job.branches) < len(job.prefixes) or job.launched == len(job.request.steps):
            return []
        return [Offer([job.id], partial(self._launch, job), lengthy=True)]

    def _think(self, job: _Job, output: Output) -> None:
        thought = job.request.thought
        assert thought is not None
        job.thought += [row for row in output.ids if row[0] not in thought.unfed_ids]
        if output.finish_reason:
            job.prefixes[0] = job.prefixes[0].extended(np.stack([*job.thought, *thought.suffix]))
            self._enqueue(job)

    def _enqueue(self, job: _Job) -> None:
        self._queue.append(job)
        if len(self._queue) == 1:
            self._begin_prefix(job)

    def _begin_prefix(self, job: _Job) -> None:
        request, index = job.request, len(job.loans)
        if index == 0:
            with suppress(RuntimeError):  # An executor takes no work once the main thread has ended.
                job.noise = self._noise_maker.submit(_noise, request.shape, request.seed)
        job.loans.append(Loan(request.rows, follows=index > 0))
        # Its one output is dropped. Finite logits are what shows the pages to be sound.
        self._generator.add(job.id, Request(job.prefixes[index], 1), bool(request.thought), job.loans[-1])

    def _launch(self, job: _Job, lease: Lease) -> Resolve:
        with self._lockstep.together("a step of a refinement"):
            self._run_step(job, lease)
        return partial(self._resolve, job, job.launched)

    def _run_step(self, job: _Job, lease: Lease) -> None:
        request = job.request
        if job.sample is None:
            noise = job.noise.result() if job.noise else _noise(request.shape, request.seed)
            job.sample, job.noise = lease.send(noise) * request.noise_scale, None
        job.sample, preview = self.steps.run(lease, job.sample, request.steps[job.launched], job.branches)
        job.launched += 1
        shown = job.sample if job.launched == len(request.steps) else preview
        lease.seal([] if shown is None else [StepOutput(shown[None], "request")], [Place(0)])

    def _resolve(self, job: _Job, step: int, results: list[list[NDArray[Any]]]) -> list[Progress | Failure]:
        if self.jobs.get(job.id) is not job:
            return []
        sample = next(iter(results[0]), None)
        if sample is not None and not np.isfinite(sample).all():
            error = EngineError("the result has NaN or infinite values; try dtype bfloat16 or float32")
            return [Failure(job.id, error)]
        return [Progress(job.id, "denoise", step, sample=sample, done=step == len(job.request.steps))]
