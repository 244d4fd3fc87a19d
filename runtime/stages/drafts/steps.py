"""The device work of a check: one forward pass over all drafts, and a sample at each of their positions."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.execution.graph_registry import GraphRegistry
from omnihal.runtime.execution.snapshot_ring import Place, StagingBuffers, StepOutput
from omnihal.runtime.execution.step import Step, StepRunner, WarmUp
from omnihal.runtime.execution.step_inputs import Arrays, StepInputs, Tensors, padded
from omnihal.runtime.layers.pipeline import Pipeline
from omnihal.runtime.layers.sampler import Sampler
from omnihal.runtime.limits import Limits
from omnihal.runtime.stages.autoregressive.saved_activations import Activations, Span
from omnihal.runtime.stages.autoregressive.scheduler import Schedule
from omnihal.runtime.stages.autoregressive.steps import AutoregressiveSteps
from omnihal.runtime.stages.drafts.draft import Draft
from omnihal.runtime.stages.drafts.draft_model import DraftModel
from omnihal.runtime.stages.drafts.drafter import Drafter
from omnihal.runtime.stages.drafts.lookup import Lookup
from omnihal.runtime.stages.drafts.payoff import Payoff
from omnihal.runtime.stages.drafts.rows import RowInputs, Rows


class DraftingSteps(AutoregressiveSteps):
    """Each position is sampled with the noise of its output's index, just as a plain step would do it.

    So a draft is right only if it equals the sample before it, and a reply never depends on its drafts.
    """

    def __init__(self, pipeline: Pipeline, ops: OpTable, graphs: GraphRegistry, limits: Limits) -> None:
        super().__init__(pipeline, ops, graphs, limits)
        self._model, self._ops, device = pipeline.generator, ops, self.slots.results.device
        self.payoff = Payoff(limits, self.shape.routed)
        self.drafter: Drafter = (
            DraftModel(pipeline.draft, self, ops, graphs, limits, self.payoff.batches)
            if pipeline.draft
            else Lookup(limits.draft_tokens)
        )
        self._rows = RowInputs(self.slots.pages, limits.page_size)
        self._samples = torch.zeros(
            limits.max_batch + 1, limits.draft_tokens + 1, 2, dtype=torch.int64, device=device
        )
        """By slot and position: the id, and its count of faults."""
        largest = self._inputs(limits.checked_tokens, 1, ())
        self._checks = StepRunner(graphs, StepInputs([largest], device))

    def launch(self, staging: StagingBuffers, schedule: Schedule) -> list[Span]:
        for sequence in schedule.decodes:
            if sequence.slot_is_stale:
                self.fill_slot(staging, sequence)
                staging.upload(self.slots.results[sequence.slot, :-1], sequence.outputs[-1])
                sequence.slot_is_stale = False
        return super().launch(staging, schedule)

    def check(self, staging: StagingBuffers, drafts: Sequence[Draft]) -> list[list[Span]]:
        """Gives each draft's spans, of which a plain one has none. Follow it with `finish_check`."""
        self.update_slots(staging, [draft.sequence for draft in drafts])
        size, rows = self.payoff.shape(len(drafts), max(len(draft.ids) for draft in drafts))
        width = self._buckets.width(max(d.sequence.computed + 1 + len(d.ids) for d in drafts), size, rows)
        replayed, (left, logits) = self._checks.run(staging, self._step(size, rows, width), drafts)
        self._graphs.eager_decode_steps += not replayed

        self._saved.begin_step()
        spans = [
            [] if d.is_plain else self._saved.save_checked(d.sequence, d.masks, left, logits, rows * number)
            for number, d in enumerate(drafts, 1)
        ]
        self._sample_in_turn(staging, spans)
        return spans

    def finish_check(
        self, staging: StagingBuffers, drafts: Sequence[Draft], spans: Sequence[Sequence[Span]]
    ) -> list[str]:
        """As `finish`, with a sample for each position in place of the slot's row."""
        extras = self.extras.results(self._saved.spans) if any(spans) else {}
        places = [_place(draft.sequence.slot, own) for draft, own in zip(drafts, spans, strict=True)]
        staging.seal([StepOutput(self._samples, "request"), *extras.values()], places)
        return list(extras)

    def warm_ups(self) -> Iterator[WarmUp]:
        yield from super().warm_ups()
        for size, rows in self.payoff.shapes():
            widths = self._buckets.widths(size, rows)
            yield from self._checks.warm_ups(self._step(size, rows, width) for width in widths)
        yield from self.drafter.warm_ups()

    def _sample_in_turn(self, staging: StagingBuffers, spans: Sequence[Sequence[Span]]) -> None:
        """Position by position, so that the penalties see each sample before the next is drawn.

        Past a wrong draft they count ids that the reply will not have, which leaves the slot stale.
        """
        for own in spans:
            if own and own[0].sequence.slot_is_stale:
                self.fill_slot(staging, own[0].sequence)
        for position, found in enumerate(zip_longest(*spans)):
            column = [span for span in found if span]
            self.masked.sample(staging, column)
            self.extras.launch(staging, column)
            slots = staging.send(np.array([span.sequence.slot for span in column], np.int64))
            to = slots * self._samples.shape[1] + position
            self._samples.view(-1, 2).index_copy_(0, to, self.slots.results.index_select(0, slots))

    def _step(self, size: int, rows: int, width: int) -> Step[Draft]:
        """Leaves the activations and the logits."""

        def work(inputs: Tensors) -> tuple[Activations, Tensor | None]:
            x = self._model.embed(inputs["ids"])
            left = self._forward.run(x, inputs["positions"], self._rows.batch(inputs, width))
            sampler = Sampler(self._ops, inputs, self.slots.seen)
            samples = torch.cat([self._model.choose(left.hidden, sampler), sampler.faults[:, None]], 1)
            self._samples.view(-1, 2).index_copy_(0, inputs["to"], samples)
            return left, sampler.logits

        name = f"a check of {size} x {rows} tokens over {width} pages"
        return Step(name, lambda drafts: self._inputs(size, rows, drafts), work)

    def _inputs(self, size: int, rows: int, drafts: Sequence[Draft]) -> Arrays:
        runs = [Rows(s, s.computed, [s.outputs[-1].item(0), *ids]) for s, ids, _ in drafts]
        arrays, to = self._rows.arrays(size, rows, runs, rows), list[int]()
        for draft, run in zip(drafts, runs, strict=True):
            first, count = draft.sequence.slot * self._samples.shape[1], len(run.ids) if draft.is_plain else 0
            to += [*[0] * (rows - count), *range(first, first + count)]
        arrays["to"] = padded(to, size * rows)
        arrays["temperature0"][arrays["to"] == 0] = 0  # The cheapest, for samples that go to the spare slot.
        return arrays


def _place(slot: int, spans: Sequence[Span]) -> Place:
    if not spans:
        return Place(slot)
    first, last = spans[0], spans[-1]
    return Place(slot, range(first.rows.start, last.rows.stop), range(first.samples.start, last.samples.stop))
