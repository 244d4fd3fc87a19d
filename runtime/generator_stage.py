"""The autoregressive stage: joins the scheduler's decisions to the device's steps and their results."""

from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

from numpy.typing import NDArray

from omnihal.platforms.errors import Error
from omnihal.runtime.errors import InvalidRequest, NonFiniteLogits, as_error
from omnihal.runtime.generation import Generation, Loan
from omnihal.runtime.generator_steps import GeneratorSteps
from omnihal.runtime.grammars import Grammars, Matcher
from omnihal.runtime.kept_rows import Span
from omnihal.runtime.lockstep import Lockstep
from omnihal.runtime.messages import Failure, Feed, FinishReason, Output, Request
from omnihal.runtime.readings import Readings
from omnihal.runtime.scheduler import Chunk, Scheduler
from omnihal.runtime.snapshot_ring import Lease
from omnihal.runtime.stage import Offer, Resolve


class GeneratorStage:
    def __init__(
        self, steps: GeneratorSteps, scheduler: Scheduler, grammars: Grammars | None, lockstep: Lockstep
    ) -> None:
        self.steps, self.scheduler, self.grammars, self._lockstep = steps, scheduler, grammars, lockstep
        self._generations: dict[int, Generation] = {}
        self.compiling: dict[Future[Matcher], Generation] = {}
        """The scheduler has yet to hear of these."""

    def add(self, id: int, request: Request, hands_on: bool = False, loan: Loan | None = None) -> None:
        generation = Generation(id, request, self.scheduler.limits.max_context, hands_on, loan)
        if request.grammar is None:
            self._schedule(generation)
        elif self.grammars is None:
            raise InvalidRequest("this model's outputs are not text, so no grammar can constrain them")
        else:
            self.compiling[self.grammars.compile(request.grammar, request.stop_ids)] = generation

    def schedule_compiled(self, patience: float) -> list[Failure]:
        """Waits up to `patience` seconds for a grammar. It counts as compiled once it is on every rank."""
        done = wait(self.compiling, patience, FIRST_COMPLETED).done
        by_rank = self._lockstep.share("the grammars", {self.compiling[future].id for future in done})
        failures = []
        for future in [future for future, g in self.compiling.items() if all(g.id in ids for ids in by_rank)]:
            generation = self.compiling.pop(future)
            if error := future.exception():
                failures.append(Failure(generation.id, _constraint_failed(error)))
            elif future.result().exhausted:
                failures.append(Failure(generation.id, _constraint_failed("it matches only an empty text")))
            else:
                generation.matcher = future.result()
                self._schedule(generation)
        return failures

    def _schedule(self, generation: Generation) -> None:
        self.scheduler.add(generation)
        self._generations[generation.id] = generation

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
        else:
            self.compiling = {future: g for future, g in self.compiling.items() if g.id != id}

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
        with self._lockstep.together("a prefill"):
            spans = self.steps.prefill(lease, chunk)
        self.scheduler.launched_chunk(chunk)
        return self._finish([chunk.generation], spans, chunk.is_last, lease)

    def _decode(self, batch: list[Generation], lease: Lease) -> Resolve | Offer:
        spans = self.steps.decode(lease, batch)
        self.scheduler.launched_batch(batch)
        finish = partial(self._finish, batch, spans, True)
        if any(span.generation.mask_is_stale for span in spans):
            return Offer([g.id for g in batch], finish)
        return finish(lease)

    def _finish(self, batch: list[Generation], spans: list[Span], drew: bool, lease: Lease) -> Resolve:
        kept = {span.generation: span for span in spans if not span.generation.finished}
        try:
            names = self.steps.finish(lease, batch if drew or kept else (), kept)
        except Exception:
            self._landed(batch)
            raise
        return partial(self._resolve, batch, kept, names, drew)

    def _resolve(
        self,
        batch: list[Generation],
        spans: Mapping[Generation, Span],
        names: list[str],
        drew: bool,
        results: list[list[NDArray[Any]]],
    ) -> list[Output | Failure]:
        replies: list[Output | Failure] = []
        for generation, (row, *rest) in zip(batch, results, strict=False):  # An early chunk may have none.
            if generation.finished:
                continue
            span, read = spans.get(generation), dict(zip(names, rest, strict=True))
            try:
                if span and generation.request.wanted.of_prompt and not generation.outputs:
                    generation.prompt_readings.append(self.steps.readings.read_prompt(span, read))
                if drew:
                    replies.append(self._accept(generation, row, span, read))
            except Error as error:
                self.remove(generation.id)
                replies.append(Failure(generation.id, as_error(error)))
        self._landed(batch)
        return replies

    def _landed(self, batch: Sequence[Generation]) -> None:
        for generation in batch:
            self.scheduler.landed(generation)

    def _accept(
        self, generation: Generation, row: NDArray[Any], span: Span | None, read: Mapping[str, NDArray[Any]]
    ) -> Output:
        output, id, faults = row[:-1], int(row[0]), int(row[-1])
        if faults:
            raise NonFiniteLogits(faults)
        self.scheduler.accept(generation, output)
        reason: FinishReason | None = None
        if id in generation.request.stop_ids or _completes(generation.matcher, id):
            reason = "stop"
        elif len(generation.outputs) == generation.max_outputs:
            reason = "length"
        if reason:
            self.remove(generation.id)
        if span is None:
            return Output(generation.id, output[None].copy(), finish_reason=reason)
        of_prompt, generation.prompt_readings = Readings.join(generation.prompt_readings), []
        of_output = self.steps.readings.read_draw(span, read, id)
        return Output(generation.id, output[None].copy(), None, reason, of_output, of_prompt)


def _completes(matcher: Matcher | None, id: int) -> bool:
    if matcher is None:
        return False
    try:
        matcher.advance(id)
    except Exception as error:
        raise _constraint_failed(error) from None
    return matcher.exhausted


def _constraint_failed(cause: object) -> InvalidRequest:
    return InvalidRequest(f"the reply cannot follow its json_schema or regex: {cause}")
