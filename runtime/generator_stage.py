"""The autoregressive stage: joins the scheduler's decisions to the device's steps and their results."""

from functools import partial
from typing import Any

from numpy.typing import NDArray

from omnihal.runtime.errors import EngineError
from omnihal.runtime.generation import Generation
from omnihal.runtime.generator_steps import GeneratorSteps
from omnihal.runtime.messages import Failure, Feed, FinishReason, Output, Request
from omnihal.runtime.scheduler import Chunk, Scheduler
from omnihal.runtime.snapshot_ring import Lease
from omnihal.runtime.stage import Offer, Resolve


class GeneratorStage:
    def __init__(self, steps: GeneratorSteps, scheduler: Scheduler) -> None:
        self.steps, self.scheduler = steps, scheduler
        self._generations: dict[int, Generation] = {}

    def add(self, id: int, request: Request) -> None:
        generation = Generation(id, request, self.scheduler.limits.max_context)
        self.scheduler.add(generation)
        self._generations[id] = generation

    def feed(self, feed: Feed) -> None:
        if generation := self._generations.get(feed.id):
            self.scheduler.feed(generation, feed.cues, feed.max_outputs)

    def set_aside(self, id: int) -> bool:
        """Takes a paused generation's slot and pages. False if it is not paused."""
        generation = self._generations.get(id)
        if generation is None or not generation.paused or generation.in_flight:
            return False
        if generation.slot:
            self.scheduler.preempt(generation)
        return True

    def remove(self, id: int) -> None:
        if generation := self._generations.pop(id, None):
            self.scheduler.finish(generation)

    def offers(self) -> list[Offer]:
        offers = []
        if batch := self.scheduler.next_batch():  # First, because it may preempt a prompt in mid-prefill.
            offers.append(Offer([g.id for g in batch], partial(self._decode, batch)))
        if chunk := self.scheduler.next_chunk():
            generation, request = chunk.generation, chunk.generation.request
            hurry = chunk.is_last and request.decode and request.streamed and not generation.outputs
            offers.append(Offer([generation.id], partial(self._prefill, chunk), first=True, hurry=hurry))
        return offers

    def _prefill(self, chunk: Chunk, lease: Lease) -> Resolve:
        self.steps.prefill(lease, chunk)
        self.scheduler.launched_chunk(chunk)
        return partial(self._resolve, [chunk.generation])

    def _decode(self, batch: list[Generation], lease: Lease) -> Resolve:
        self.steps.decode(lease, batch)
        self.scheduler.launched_batch(batch)
        return partial(self._resolve, batch)

    def _resolve(self, batch: list[Generation], results: list[list[NDArray[Any]]]) -> list[Output | Failure]:
        replies = [
            self._accept(generation, row)
            for generation, (row,) in zip(batch, results, strict=False)  # An early chunk brings no result.
            if not generation.finished
        ]
        for generation in batch:
            self.scheduler.landed(generation)
        return replies

    def _accept(self, generation: Generation, row: NDArray[Any]) -> Output | Failure:
        output, faults = row[:-1], int(row[-1])
        if faults:
            self.remove(generation.id)
            message = f"the model gave {faults} logits that are NaN or infinite; try dtype float32"
            return Failure(generation.id, EngineError(message))
        self.scheduler.accept(generation, output)
        reason: FinishReason | None = None
        if int(output[0]) in generation.request.stop_ids:
            reason = "stop"
        elif len(generation.outputs) == generation.max_outputs:
            reason = "length"
        if reason:
            self.remove(generation.id)
        return Output(generation.id, output[None].copy(), finish_reason=reason)
