"""The autoregressive stage: joins the scheduler's decisions to the device's steps and their results."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from time import monotonic
from typing import Any

from numpy.typing import NDArray

from omnihal.platforms.errors import Error
from omnihal.runtime.distributed.lockstep import Lockstep
from omnihal.runtime.errors import InvalidRequest, NonFiniteLogits, as_error
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.execution.step import WarmUp
from omnihal.runtime.messages import Failure, Feed, FinishReason, Output, Request
from omnihal.runtime.stages.autoregressive.constraint import Constraint, grammar_failed
from omnihal.runtime.stages.autoregressive.grammars import Grammars, Matcher, in_background
from omnihal.runtime.stages.autoregressive.saved_activations import Span
from omnihal.runtime.stages.autoregressive.scheduler import Schedule, Scheduler
from omnihal.runtime.stages.autoregressive.sequence import KVReservation, SequenceState
from omnihal.runtime.stages.autoregressive.steps import AutoregressiveSteps
from omnihal.runtime.stages.stage import Batch, Downloads, Need

MOST_HURRIED = 16
"""Sequences in a step. A first frame is voiced before the next step, unless more than these would wait."""


class AutoregressiveStage:
    def __init__(
        self, steps: AutoregressiveSteps, scheduler: Scheduler, grammars: Grammars | None, lockstep: Lockstep
    ) -> None:
        self.steps, self.scheduler, self.lockstep, self._grammars = steps, scheduler, lockstep, grammars
        self._sequences: dict[int, SequenceState] = {}
        self.awaiting_grammar: dict[Future[Any], SequenceState] = {}
        """For it to compile, before the scheduler hears of them, or for a slow one's next mask."""

    @property
    def is_empty(self) -> bool:
        return not (self._sequences or self.awaiting_grammar) and self.scheduler.is_empty

    def add(
        self, id: int, request: Request, cache_scope: bytes | None, reservation: KVReservation | None = None
    ) -> None:
        if request.output_options.routed_experts and not self.steps.shape.routed:
            raise InvalidRequest("routed_experts is for a mixture of experts, and this model has none")
        due = self.lockstep.follow("the time", monotonic()) + request.slack
        sequence = SequenceState(
            id, request, self.scheduler.limits.max_context, due, cache_scope, reservation
        )
        if request.grammar is None:
            self._enqueue(sequence)
        elif self._grammars is None:
            raise InvalidRequest("this model's outputs are not text, so no grammar can constrain them")
        else:
            self.awaiting_grammar[self._grammars.compile(request.grammar, request.stop_ids)] = sequence

    def collect_grammars(self, patience: float) -> list[Output | Failure]:
        """Waits up to `patience` seconds for a grammar's work, which is done once it is on every rank."""
        awaiting = self.awaiting_grammar
        done = wait(awaiting, patience, FIRST_COMPLETED).done
        by_rank = self.lockstep.share("the grammars", {awaiting[future].id for future in done})
        replies: list[Output | Failure] = []
        for future in [future for future, s in awaiting.items() if all(s.id in ids for ids in by_rank)]:
            sequence = awaiting.pop(future)
            try:
                if not sequence.outputs:
                    self._enqueue(sequence, _compiled(future))
                    continue
                sequence.masks_made += 1
                if output := self._conclude(sequence, stops=future.result()):
                    replies.append(output)
            except Error as error:
                replies.append(Failure(sequence.id, as_error(error)))
        return replies

    def accept(
        self,
        sequence: SequenceState,
        row: NDArray[Any],
        span: Span | None,
        extras: Mapping[str, NDArray[Any]],
    ) -> Output | None:
        """Takes a slot's row of results, and gives the output if it is due."""
        output, id, faults = row[:-1], row.item(0), row.item(-1)
        if faults:
            raise NonFiniteLogits(faults)
        self.scheduler.accept(sequence, output)
        if span:
            sequence.extras.append(self.steps.extras.read_output(span, extras, id))
        return self.follow(sequence, id)

    def follow(self, sequence: SequenceState, id: int) -> Output | None:
        """Passes an accepted output to the sequence's constraint, and gives it if it is due."""
        constraint, stops = sequence.constraint, id in sequence.request.stop_ids
        if stops or constraint is None:
            return self._conclude(sequence, stops)
        if sequence.masks_made == math.inf:
            return self._conclude(sequence, constraint.advance(id))
        self.awaiting_grammar[in_background(partial(constraint.advance, id))] = sequence
        return None

    def _conclude(self, sequence: SequenceState, stops: bool) -> Output | None:
        reason: FinishReason | None = None
        if stops or len(sequence.outputs) == sequence.max_outputs:
            reason = "stop" if stops else "length"
            self.remove(sequence.id)
        return sequence.take_output(reason) if reason or sequence.gives_each_output else None

    def _enqueue(self, sequence: SequenceState, matcher: Matcher | None = None) -> None:
        # A model whose outputs are not text holds back its own stop, through `Sampler.may_stop`.
        if matcher or (self._grammars and Constraint.is_needed(sequence.request)):
            sequence.constraint = Constraint(sequence.request, self.steps.shape.vocabulary, matcher)
        self.scheduler.add(sequence)
        self._sequences[sequence.id] = sequence

    def feed(self, feed: Feed) -> None:
        if sequence := self._sequences.get(feed.id):
            self.scheduler.feed(sequence, feed.streamed_text, feed.max_outputs, feed.min_outputs)

    def set_aside(self, id: int) -> bool:
        """Takes a paused sequence's slot and pages. False if it is not paused."""
        sequence = self._sequences.get(id)
        if sequence is None or not sequence.paused or sequence.in_flight:
            return False
        if sequence.slot:
            self.scheduler.preempt(sequence)
        return True

    def remove(self, id: int) -> None:
        if sequence := self._sequences.pop(id, None):
            self.scheduler.finish(sequence)
        for future in [future for future, s in self.awaiting_grammar.items() if s.id == id]:
            del self.awaiting_grammar[future]

    def schedule(self) -> list[Batch]:
        return self.batches(self.scheduler.schedule())

    def batches(self, schedule: Schedule) -> list[Batch]:
        return [_Step(self, schedule)] if schedule.decodes or schedule.chunks else []

    def warm_ups(self) -> Iterator[WarmUp]:
        yield from self.steps.warm_ups()
        yield from self.steps.extras.warm_ups()
        if self._grammars:
            self._grammars.warm_up()
            yield from self.steps.masked.warm_ups()


class _Step(Batch):
    def __init__(self, stage: AutoregressiveStage, schedule: Schedule) -> None:
        self._stage, self._schedule, self._sequences = stage, schedule, schedule.sequences
        self.ids = [sequence.id for sequence in self._sequences]
        self._in_mid_prompt = {chunk.sequence for chunk in schedule.chunks if not chunk.is_last}
        if schedule.chunks:
            self.need = Need.FIRST
            beginning = (chunk.sequence for chunk in schedule.chunks if chunk.is_last)
            heard = any(s.request.decode and s.request.streamed and not s.outputs for s in beginning)
            self.hurry = heard and len(self.ids) <= MOST_HURRIED

    def launch(self, staging: StagingBuffers) -> None:
        stage = self._stage
        if self._schedule.chunks:  # With no graph it may run out of memory, and on one rank only.
            with stage.lockstep.together_in_step("a prefill"):
                self._spans = stage.steps.launch(staging, self._schedule)
        else:
            self._spans = stage.steps.launch(staging, self._schedule)
        stage.scheduler.launched(self._schedule)
        self.awaits_earlier = any(span.masked and span.sequence.mask_is_stale for span in self._spans)

    def finish(self, staging: StagingBuffers) -> None:
        self._saved = {span.sequence: span for span in self._spans if not span.sequence.finished}
        try:
            self._extra_names = self._stage.steps.finish(staging, self._sequences, self._saved)
        except Exception:
            self._complete()
            raise

    def resolve(self, downloads: Downloads) -> list[Output | Failure]:
        replies: list[Output | Failure] = []
        now, before = monotonic(), []
        for sequence, (row, *extras) in zip(self._sequences, downloads, strict=True):
            if sequence.finished:
                continue
            span = self._saved.get(sequence)
            named = dict(zip(self._extra_names, extras, strict=True)) if span else {}
            try:
                if span and sequence.request.output_options.of_prompt and not sequence.outputs:
                    sequence.prompt_extras.append(self._stage.steps.extras.read_prompt(span, named))
                if sequence in self._in_mid_prompt:
                    continue
                if output := self._stage.accept(sequence, row, span, named):
                    replies.append(output)
                before.append(sequence.output_at)
                sequence.output_at = now
            except Error as error:
                self._stage.remove(sequence.id)
                replies.append(Failure(sequence.id, as_error(error)))
        self._stage.scheduler.counts.add_outputs(now, before)
        self._complete()
        return replies

    def _complete(self) -> None:
        for sequence in self._sequences:
            self._stage.scheduler.completed(sequence)


def _compiled(future: Future[Matcher]) -> Matcher:
    if error := future.exception():
        raise grammar_failed(error)
    if future.result().exhausted:
        raise grammar_failed("it matches only an empty text")
    return future.result()
