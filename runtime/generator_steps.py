"""The device work of an autoregressive model: prefill, the first draw after it, and decode."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omnihal.platforms.ops.op import LARGEST_BUCKET
from omnihal.platforms.ops.paged_batch import PagedBatch
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.generation import Generation
from omnihal.runtime.generator_inputs import GeneratorInputs
from omnihal.runtime.graph_registry import GraphRegistry, powers_of_two
from omnihal.runtime.kept_rows import KeptRows, Span
from omnihal.runtime.masked_draws import MaskedDraws
from omnihal.runtime.pipeline import Autoregressive
from omnihal.runtime.reading_steps import ReadingSteps
from omnihal.runtime.sampler import Sampler, unmasked_sampler_inputs
from omnihal.runtime.scheduler import Chunk
from omnihal.runtime.settings import Limits
from omnihal.runtime.slot_table import SlotTable
from omnihal.runtime.snapshot_ring import Lease, Place, StepOutput
from omnihal.runtime.stage import Step, StepRunner
from omnihal.runtime.step_inputs import StepInputs, Tensors

SMALLEST_PREFILL = 16
SMALLEST_CONTEXT = 64
MOST_PADDING = 4096
"""Cache rows. Attending over this many costs about as much as reading the weights for another step."""


def _by_length(batch: Sequence[Generation]) -> list[list[Generation]]:
    """Splits a batch whose attention costs its longest context for each member, where that saves work."""
    ordered = sorted(batch, key=lambda generation: -generation.computed)
    groups = [[ordered[0]]]
    for index, generation in enumerate(ordered[1:], 1):
        longest = groups[-1][0].computed
        saved = (longest - generation.computed) * (len(ordered) - index)
        if saved > MOST_PADDING and longest > 2 * generation.computed:
            groups.append([])
        groups[-1].append(generation)
    return groups


class GeneratorSteps:
    def __init__(
        self,
        model: Autoregressive,
        ops: OpTable,
        graphs: GraphRegistry,
        limits: Limits,
        embed_block: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._model, self._ops, self._graphs, self._limits = model, ops, graphs, limits
        self._embed_block = embed_block
        self._longest_chunk = min(max(limits.prefill_chunk, model.shape.longest_block), limits.max_context)
        shape, attention = model.shape, model.attention
        device = attention.device
        self.caches = attention.allocate(limits.pages + 1, limits.page_size)
        self._slots = SlotTable(shape, limits, device)
        self._hidden = torch.zeros(1, shape.hidden, dtype=attention.dtype, device=device)
        self._inputs = GeneratorInputs(shape, limits.page_size)
        self._batches = powers_of_two(1, limits.max_batch)
        smallest = SMALLEST_PREFILL if graphs.enabled else 1  # Eager steps have no padding.
        self._prefills = powers_of_two(smallest, min(limits.prefill_chunk, limits.max_context))
        self._widths = powers_of_two(limits.pages_for(SMALLEST_CONTEXT), limits.table_width)
        largest = [self._inputs.prefill(self._longest_chunk, ()), self._inputs.decode(limits.max_batch, ())]
        self.runner = StepRunner(graphs, StepInputs(largest, device))
        self._kept = KeptRows(model, self._longest_chunk, limits.max_batch)
        self.readings = ReadingSteps(model, graphs, self._slots, self._kept)
        self.masked = MaskedDraws(ops, graphs, self._slots, self._kept.logits)

    def prefill(self, lease: Lease, chunk: Chunk) -> list[Span]:
        """After a prompt's last chunk it draws the first output. Follow it with `finish`."""
        generation, count = chunk.generation, chunk.end - chunk.start
        self._slots.update(lease, generation)
        rows = self._graphs.bucket(count, self._prefills) if self._graphs.pays_for(count) else count
        visible = generation.rows.last_visible[chunk.start : chunk.end]
        blocks = {
            rows - chunk.end + first: lease.send(media)
            for first, media in generation.rows.blocks.items()
            if chunk.start <= first < chunk.end
        }
        causal = not blocks and bool((visible == np.arange(chunk.start, chunk.end)).all())
        step = self._prefill_step(rows, self._width(chunk.end, 1, rows, causal), causal, blocks)
        hidden = self.runner.run(lease, step, [chunk]).left
        spans = self._kept.keep_prefill(generation, chunk.start, chunk.end, hidden)
        if chunk.is_last:
            logits = self.runner.run(lease, self._first_draw_step(), [generation]).left
            self._kept.keep_logits([generation], 0, logits)
        return spans

    def decode(self, lease: Lease, batch: Sequence[Generation]) -> list[Span]:
        """Follow it with `finish`."""
        for generation in batch:
            self._slots.update(lease, generation)
        spans: list[Span] = []
        for group in [batch] if self._follows_length(len(batch), 1) else _by_length(batch):
            size = self._graphs.bucket(len(group), self._batches)
            width = self._width(max(g.computed for g in group) + 1, size, 1)
            if kept := [g for g in group if g.needs_draw_kept]:  # First, so that one slice holds them.
                group = [*kept, *(g for g in group if not g.needs_draw_kept)]
            replayed, (hidden, logits) = self.runner.run(lease, self._decode_step(size, width), group)
            self._graphs.eager_decode_steps += not replayed
            if kept:
                spans += self._kept.keep_decode(kept, len(spans), hidden, logits)
        return spans

    def finish(
        self, lease: Lease, batch: Sequence[Generation], spans: Mapping[Generation, Span]
    ) -> list[str]:
        """Seals the lease. It brings each generation a row (the output, then its count of faults) and its
        part of the results that are named."""
        if masked := [span for g, span in spans.items() if g.matcher and span.logits_row is not None]:
            self.masked.draw(lease, masked)
        results = self.readings.launch(lease, list(spans.values())) if spans else {}
        outputs = [StepOutput(self._slots.results, "request")] if batch else []
        outputs += [StepOutput(tensor, "token") for tensor in results.values()]
        lease.seal(outputs, [Place(g.slot, spans[g].rows) if g in spans else Place(g.slot) for g in batch])
        return list(results)

    def all_steps(self) -> Iterator[Step[Any]]:
        """Every step that a causal request can need."""
        contexts = [width * self._limits.page_size for width in self._widths] if self._graphs.enabled else [1]
        for size in reversed(self._batches):  # The largest first, so that the others fit in its memory.
            for width in sorted({self._width(context, size, 1) for context in contexts}, reverse=True):
                yield self._decode_step(size, width)
        for rows in reversed(self._prefills):
            for width in sorted({self._width(context, 1, rows) for context in contexts}, reverse=True):
                yield self._prefill_step(rows, width, True, {})
        yield self._first_draw_step()

    def block_warm_ups(self) -> Iterator[Callable[[Lease], object]]:
        """Chunks with a bidirectional block have no graphs. One layer settles the kernels of each bucket."""
        if self._model.shape.longest_block > 1:
            for rows in powers_of_two(self._prefills[0], min(self._longest_chunk, LARGEST_BUCKET)):
                step = self._prefill_step(rows, self._width(rows, 1, rows, False), False, {}, layers=1)
                yield partial(self.runner.run, step=step, items=())

    def _follows_length(self, sequences: int, rows: int, causal: bool = True) -> bool:
        return self._ops.follows_length(
            self._model.attention.spec(sequences, rows, self._limits.page_size, causal)
        )

    def _width(self, context: int, sequences: int, rows: int, causal: bool = True) -> int:
        """The page table's width for a step. Reference attention costs in proportion to it."""
        if self._follows_length(sequences, rows, causal) and self._graphs.enabled:
            return self._limits.table_width
        return self._graphs.bucket(self._limits.pages_for(context), self._widths)

    def _prefill_step(
        self, rows: int, width: int, causal: bool, blocks: Mapping[int, Tensor], layers: int | None = None
    ) -> Step[Chunk]:
        """`blocks` has media by the row of the step that its block starts at."""

        def work(inputs: Tensors) -> Tensor:
            x = self._model.embed(inputs["rows"])
            if self._model.shape.vectors:
                x = x + inputs["vectors"].to(x.dtype).index_select(0, inputs["vector_of"])
            for first, media in blocks.items():
                assert self._embed_block is not None
                block = self._embed_block(media)
                x[first : first + len(block)].copy_(block)
            hidden = self._forward(x, inputs, width, None if causal else inputs["visible"].int(), layers)
            self._hidden.copy_(hidden[-1:])
            return hidden

        name = f"prefill of {rows} {'causal' if causal else 'mixed'} rows over {width} pages"
        graphed = causal and rows in self._prefills and self._graphs.pays_for(rows)
        return Step(name, partial(self._inputs.prefill, rows), work, graphed)

    def _first_draw_step(self) -> Step[Generation]:
        inputs = partial(unmasked_sampler_inputs, size=1, samplers=self._model.shape.samplers)
        return Step("the first draw", inputs, partial(self._choose, self._hidden))

    def _decode_step(self, size: int, width: int) -> Step[Generation]:
        def work(inputs: Tensors) -> tuple[Tensor, Tensor | None]:
            rows = self._slots.results[:, :-1].index_select(0, inputs["owners"])
            if self._model.shape.cue_width:
                rows = torch.cat([inputs["cues"], rows], 1)
            hidden = self._forward(self._model.embed(rows), inputs, width)
            return hidden, self._choose(hidden, inputs)

        return Step(f"decode of {size} over {width} pages", partial(self._inputs.decode, size), work)

    def _forward(
        self, x: Tensor, inputs: Tensors, width: int, visible: Tensor | None = None, layers: int | None = None
    ) -> Tensor:
        table = self._slots.pages[:, :width].index_select(0, inputs["owners"])
        host_lengths = self._inputs.host_lengths[len(table)]
        batch = PagedBatch(table, inputs["lengths"].int(), inputs["write_at"], host_lengths, visible)
        return self._model.forward(x, inputs["positions"], self.caches[:layers], batch)

    def _choose(self, hidden: Tensor, inputs: Tensors) -> Tensor | None:
        sampler = Sampler(self._ops, inputs, self._slots.seen)
        self._slots.record(inputs["slots"], self._model.choose(hidden, sampler), sampler.faults)
        return sampler.logits
