"""The autoregressive stage with drafts: a step that only decodes may check some, and give several outputs."""

import math
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from numpy.typing import NDArray

from omnihal.platforms.errors import Error
from omnihal.runtime.distributed.lockstep import Lockstep
from omnihal.runtime.errors import as_error
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.messages import Failure, Output
from omnihal.runtime.stages.autoregressive.grammars import Grammars
from omnihal.runtime.stages.autoregressive.saved_activations import Span
from omnihal.runtime.stages.autoregressive.scheduler import Schedule, Scheduler
from omnihal.runtime.stages.autoregressive.sequence import SequenceState
from omnihal.runtime.stages.autoregressive.stage import AutoregressiveStage
from omnihal.runtime.stages.autoregressive.steps import AutoregressiveSteps
from omnihal.runtime.stages.drafts.draft import Draft, make_draft
from omnihal.runtime.stages.drafts.drafter import TrackRecord
from omnihal.runtime.stages.drafts.steps import DraftingSteps
from omnihal.runtime.stages.stage import Batch, Downloads


class DraftingStage(AutoregressiveStage):
    """Drafts follow the last output, so a check is launched and collected with no other step in flight.

    The steps that check nothing overlap as ever.
    """

    steps: DraftingSteps

    def __init__(
        self, steps: AutoregressiveSteps, scheduler: Scheduler, grammars: Grammars | None, lockstep: Lockstep
    ) -> None:
        super().__init__(steps, scheduler, grammars, lockstep)
        self._forced: WeakKeyDictionary[SequenceState, TrackRecord] = WeakKeyDictionary()
        self._barred: WeakSet[SequenceState] = WeakSet()
        self.is_checking = False
        """Until the check is collected, nobody knows where its sequences' next tokens lie."""

    def schedule(self) -> list[Batch]:
        return [] if self.is_checking else super().schedule()

    def batches(self, schedule: Schedule) -> list[Batch]:
        decodes, drafter = schedule.decodes, self.steps.drafter
        if schedule.chunks or not 0 < len(decodes) <= self.steps.payoff.batches[-1]:
            return super().batches(schedule)
        if self.scheduler.limits.pipeline_stages > 1 and self.scheduler.running[1:]:
            return super().batches(schedule)  # A check would drain the pipeline of the others' steps.
        chances, guessing = {}, set()
        for sequence in decodes:
            most = self._most_drafts(sequence)
            own, forced = drafter.chances(sequence, most), self._forced_chances(sequence, most)
            chances[sequence] = max(forced, own, key=sum)
            if chances[sequence] is own:
                guessing.add(sequence)
        if not (best := self.steps.payoff.best_count(list(chances.values()), drafter.cost * bool(guessing))):
            return super().batches(schedule)
        if any(sequence.in_flight for sequence in decodes):
            return []
        counts = {s: self._make_room(s, min(best, len(chances[s]))) for s in decodes}
        wanted = {s: count for s, count in counts.items() if count and s in guessing}
        if batch := drafter.prepare(wanted, self.lockstep):
            return [batch]
        drafts = [self._draft(s, drafter.guess(s) if s in guessing else (), counts[s]) for s in decodes]
        return [_Check(self, drafts)] if any(draft.ids for draft in drafts) else super().batches(schedule)

    def bar(self, sequence: SequenceState) -> None:
        """Its check met a logit that is not finite. A draft may be the cause, so it gets no more.

        It also gives up its pages, since a kernel that reads them whole would meet that draft's NaN again.
        """
        self._barred.add(sequence)
        self.scheduler.preempt(sequence)

    def _most_drafts(self, sequence: SequenceState) -> int:
        """A slow grammar's masks are made off the engine's thread, so none can be made for a draft."""
        if sequence in self._barred or sequence.masks_made != math.inf or not sequence.outputs:
            return 0
        return min(self.scheduler.limits.draft_tokens, sequence.max_outputs - sequence.sampled - 1)

    def _forced_chances(self, sequence: SequenceState, most: int) -> list[float]:
        """The grammar forces a text, which the model may yet spell with other tokens."""
        if not (most and sequence.request.grammar):
            return []
        record = self._forced.setdefault(sequence, TrackRecord())
        chance = record.chance(sequence.outputs)
        record.guess = record.guess or self._draft(sequence, (), most).ids
        return [chance] * min(len(record.guess), most)

    def _draft(self, sequence: SequenceState, guess: Sequence[int], most: int) -> Draft:
        return make_draft(sequence, guess, most, self.steps.shape.vocabulary, self._grammars)

    def _make_room(self, sequence: SequenceState, drafts: int) -> int:
        """Gives how many of them have a place. They take only pages that no other sequence needs."""
        scheduler, start = self.scheduler, sequence.computed + 1
        missing = scheduler.limits.pages_for(start + drafts) - len(sequence.pages)
        if missing > 0:
            sequence.pages += scheduler.pool.acquire((), missing, headroom=len(scheduler.running) - 1) or []
        return min(drafts, len(sequence.pages) * scheduler.limits.page_size - start)


class _Check(Batch):
    """A sequence advances only by what it accepts. The KV of a rejected draft lies past its end, where it is
    never shared, and the next step writes over it."""

    hurry = True

    def __init__(self, stage: DraftingStage, drafts: Sequence[Draft]) -> None:
        self._stage, self._drafts = stage, drafts
        self.ids = [draft.sequence.id for draft in drafts]

    def launch(self, staging: StagingBuffers) -> None:
        self._spans = self._stage.steps.check(staging, self._drafts)

    def finish(self, staging: StagingBuffers) -> None:
        self._extra_names = self._stage.steps.finish_check(staging, self._drafts, self._spans)
        self._stage.is_checking = True
        for draft in self._drafts:
            draft.sequence.in_flight += 1

    def resolve(self, downloads: Downloads) -> list[Output | Failure]:
        stage, counts = self._stage, self._stage.scheduler.counts
        stage.is_checking = False
        replies: list[Output | Failure] = []
        now, before = monotonic(), list[float | None]()
        for draft, spans, (samples, *extras) in zip(self._drafts, self._spans, downloads, strict=True):
            sequence, had = draft.sequence, len(draft.sequence.outputs)
            named = dict(zip(self._extra_names, extras, strict=True))
            is_spoiled = bool(draft.ids) and samples[: len(draft.ids) + 1, -1].any()
            try:
                if not (sequence.finished or is_spoiled):
                    self._accept(draft, samples, spans, named, replies)
            except Error as error:
                stage.remove(sequence.id)
                replies.append(Failure(sequence.id, as_error(error)))
            if gained := len(sequence.outputs) - had:
                before += [sequence.output_at, *[now] * (gained - 1)]
                sequence.output_at = now
                counts.accepted += gained - 1
            counts.drafted += len(draft.ids)
            sequence.slot_is_stale = not spans or gained < len(spans)
            stage.scheduler.completed(sequence)
            if is_spoiled and not sequence.finished:
                stage.bar(sequence)
        counts.add_outputs(now, before)
        return replies

    def _accept(
        self,
        draft: Draft,
        samples: NDArray[Any],
        spans: Sequence[Span],
        extras: Mapping[str, NDArray[Any]],
        replies: list[Output | Failure],
    ) -> None:
        sequence = draft.sequence
        for position, (row, drafted) in enumerate(zip(samples, [*draft.ids, None], strict=False)):
            sequence.computed += 1
            sequence.sampled += 1
            span = spans[position] if spans and sequence.request.output_options.of_outputs else None
            own = {name: values[position : position + 1] for name, values in extras.items()}
            if output := self._stage.accept(sequence, row, span, own):
                replies.append(output)
            if sequence.finished or row.item(0) != drafted:
                return
