"""Launches the device work of a schedule: the forward pass, sampling, and any extra outputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from omnihal.platforms.ops.op import LARGEST_BUCKET
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.execution.graph_registry import GraphRegistry, bucket_sizes
from omnihal.runtime.execution.snapshot_ring import Place, StagingBuffers, StepOutput
from omnihal.runtime.execution.step import Step, StepRunner, WarmUp
from omnihal.runtime.execution.step_inputs import StepInputs
from omnihal.runtime.kv.page_clearing import PageClearer
from omnihal.runtime.layers.pipeline import Pipeline
from omnihal.runtime.limits import Limits
from omnihal.runtime.stages.autoregressive.buckets import Buckets
from omnihal.runtime.stages.autoregressive.extra_output_steps import ExtraOutputSteps
from omnihal.runtime.stages.autoregressive.forward import ForwardSteps
from omnihal.runtime.stages.autoregressive.inputs import PackedShape
from omnihal.runtime.stages.autoregressive.masked_sampling import MaskedSampling
from omnihal.runtime.stages.autoregressive.saved_activations import SavedActivations, Span
from omnihal.runtime.stages.autoregressive.scheduler import Schedule
from omnihal.runtime.stages.autoregressive.sequence import SequenceState
from omnihal.runtime.stages.autoregressive.token_budget import Chunk


class AutoregressiveSteps:
    def __init__(self, pipeline: Pipeline, ops: OpTable, graphs: GraphRegistry, limits: Limits) -> None:
        model, most = pipeline.generator, limits.max_batch
        self.shape, self._graphs, self._limits = model.shape, graphs, limits
        self._forward = forward = ForwardSteps(model, ops, limits, pipeline.embed_block)
        self.caches, self.slots = forward.caches, forward.slots
        self._clearer = PageClearer(self.caches, ops)
        self._buckets = Buckets(model.attention, ops, graphs, limits)
        longest_block = min(model.shape.longest_block, limits.max_context)
        self._most_tokens = tokens = max(limits.prefill_chunk + most, longest_block)
        largest = [
            forward.inputs.decode(most, ()),
            forward.inputs.prefill(tokens, ()),
            forward.inputs.packed(PackedShape(tokens, most, most), ()),
        ]
        self._runner = StepRunner(graphs, StepInputs(largest, model.attention.device))
        self._saved = SavedActivations(model, *(max(rows, limits.checked_tokens) for rows in (tokens, most)))
        self.extras = ExtraOutputSteps(model, graphs, self.slots, self._saved)
        self.masked = MaskedSampling(ops, graphs, self.slots, self._saved)

    def launch(self, staging: StagingBuffers, schedule: Schedule) -> list[Span]:
        """The forward pass, and each output that needs no mask. Follow it with `finish`."""
        self.update_slots(staging, schedule.sequences)
        if self._limits.pipeline_stages > 1 and schedule.decodes:  # Another rank has sampled their inputs.
            self.slots.set_last_outputs(staging, {s.slot: s.outputs[-1] for s in schedule.decodes})
        self._saved.begin_step()
        # One slice holds the activations to save, and attention starts on its longest contexts.
        decodes = sorted(schedule.decodes, key=lambda s: (not s.saves_activations, -s.computed))
        if not schedule.chunks:
            self._decode(staging, decodes)
        elif len(schedule.chunks) == 1 and not decodes:
            self._prefill(staging, schedule.chunks[0])
        else:
            self._packed(staging, Schedule(decodes, schedule.chunks))
        if schedule.chunks and schedule.sampling:
            self._sample(staging, schedule.sampling)
        return self._saved.spans

    def finish(
        self, staging: StagingBuffers, sequences: Sequence[SequenceState], spans: Mapping[SequenceState, Span]
    ) -> list[str]:
        """Seals the staging buffers. Each sequence gets its slot's row (the last output, then its count of
        faults), and its part of each extra output that the result names."""
        if masked := [span for span in spans.values() if span.masked]:
            self.masked.sample(staging, masked)
        extras = {}
        if saved := list(spans.values()):
            self.extras.launch(staging, saved)
            extras = self.extras.results(saved)
        places = [
            Place(s.slot, spans[s].rows, spans[s].samples) if s in spans else Place(s.slot) for s in sequences
        ]
        staging.seal([StepOutput(self.slots.results, "request"), *extras.values()], places)
        return list(extras)

    def warm_ups(self) -> Iterator[WarmUp]:
        """They capture every graph, and settle the kernels of the steps that have none."""
        return self._runner.warm_ups(self._all_steps())

    def _decode(self, staging: StagingBuffers, decodes: Sequence[SequenceState]) -> None:
        for group in self._buckets.decode_groups(decodes):
            size = self._buckets.batch(len(group))
            width = self._buckets.width(max(s.computed for s in group) + 1, size, 1)
            replayed, (left, logits) = self._runner.run(staging, self._forward.decode(size, width), group)
            self._graphs.eager_decode_steps += not replayed
            self._saved.save_logits(self._saved.save_decodes(group, left), logits)

    def _prefill(self, staging: StagingBuffers, chunk: Chunk) -> None:
        (sequence, start, end), causal = chunk, chunk.is_causal
        bucket = self._buckets.prefill(end - start) if causal else None
        blocks: dict[int, Tensor] | None = None
        if not causal:
            blocks = {
                at - start: staging.send(b) for at, b in sequence.tokens.blocks.items() if start <= at < end
            }
        size = bucket or end - start
        width, last_only = self._buckets.width(end, 1, size, causal), not (bucket or _saves_prompt([chunk]))
        step = self._forward.prefill(size, width, bool(bucket), blocks, last_only=last_only)
        self._saved.save_chunk(chunk, self._runner.run(staging, step, [chunk]).left, size)

    def _packed(self, staging: StagingBuffers, schedule: Schedule) -> None:
        decodes, chunks = schedule
        tokens = len(decodes) + sum(chunk.end - chunk.start for chunk in chunks)
        bucket = self._buckets.packed_shape(tokens, len(chunks))
        shape = bucket or PackedShape(tokens, len(decodes), len(chunks))
        last_only = not (bucket or _saves_prompt(chunks))
        step = self._forward.packed(shape, self._limits.table_width, bool(bucket), last_only=last_only)
        left, end = self._runner.run(staging, step, [schedule]).left, len(decodes)
        self._saved.save_decodes(decodes, left)
        for chunk in chunks:
            end += chunk.end - chunk.start
            self._saved.save_chunk(chunk, left, end)

    def _sample(self, staging: StagingBuffers, sequences: Sequence[SequenceState]) -> None:
        spans = [span for span in self._saved.spans if span.logits_row is not None]
        ordered = list(dict.fromkeys([*(span.sequence for span in spans), *sequences]))
        logits = self._runner.run(
            staging, self._forward.sample(self._buckets.batch(len(ordered))), ordered
        ).left
        self._saved.save_logits(spans, logits)

    def update_slots(self, staging: StagingBuffers, sequences: Sequence[SequenceState]) -> None:
        """Sends what has changed since each sequence's last launch."""
        changed = [s for s in sequences if s.pages_on_device < len(s.pages)]
        if not changed:
            return
        for sequence in changed:
            if not sequence.pages_on_device:
                self.fill_slot(staging, sequence)
        self.slots.add_pages(staging, [(s.slot, s.pages_on_device, s.pages) for s in changed])
        size = self._limits.page_size
        unwritten = [page for s in changed for page in s.pages[max(s.pages_on_device, s.computed // size) :]]
        self._clearer.clear(staging, unwritten)
        for sequence in changed:
            sequence.pages_on_device = len(sequence.pages)

    def fill_slot(self, staging: StagingBuffers, sequence: SequenceState) -> None:
        """Sends what the penalties and biases need, as of the outputs so far."""
        request = sequence.request
        if request.adjustments:
            self.masked.adjuster.fill_slot(staging, sequence)
        if request.repetition_penalty != 1:  # At 1, `seen` is unused.
            outputs = np.array([output[0] for output in sequence.outputs], np.int64)
            self.slots.set_seen(staging, sequence.slot, np.concatenate([request.penalised, outputs]))

    def _all_steps(self) -> Iterator[Step[Any]]:
        """The largest of each kind first, so that the others fit in its memory."""
        buckets, forward, table_width = self._buckets, self._forward, self._limits.table_width
        for size in reversed(buckets.batches):
            yield from (forward.decode(size, width) for width in buckets.widths(size, 1))
            yield forward.sample(size)
        for size in reversed(buckets.prefills):
            yield from (forward.prefill(size, width, True) for width in buckets.widths(1, size))
        for shape in filter(None, map(buckets.packed_shape, reversed(buckets.packed))):
            yield forward.packed(shape, table_width, True)
        layers = self.shape.warm_up_layers
        for size in bucket_sizes(1, min(self._most_tokens, LARGEST_BUCKET)):
            if self._limits.packs and not buckets.packed_shape(size):
                yield forward.packed(PackedShape(size, 0, 0), table_width, False, layers=layers)
            if not buckets.prefill(size):
                yield forward.prefill(size, buckets.width(1, 1, size), False, layers=layers)
            if self.shape.longest_block > 1:
                yield forward.prefill(size, buckets.width(1, 1, size, False), False, {}, layers=layers)


def _saves_prompt(chunks: Sequence[Chunk]) -> bool:
    return any(chunk.sequence.request.output_options.of_prompt for chunk in chunks)
