"""An encoder-decoder model's encoder, which fills the cross-attention pages of newly admitted sequences."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from omnihal.runtime.execution.graph_registry import GraphRegistry
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.execution.step import Step, StepRunner, WarmUp
from omnihal.runtime.execution.step_inputs import Arrays, StepInputs, Tensors
from omnihal.runtime.kv.page_pool import SPARE_PAGE
from omnihal.runtime.layers.pipeline import SourceEncoder
from omnihal.runtime.messages import Result
from omnihal.runtime.stages.autoregressive.sequence import SequenceState
from omnihal.runtime.stages.autoregressive.stage import AutoregressiveStage
from omnihal.runtime.stages.stage import Batch, Downloads, Need

MOST_SOURCES = 8
"""In one batch, whatever the token budget. A source costs too much to pad with, so each size has a graph."""


class SourceStage:
    """It holds nothing: the generator's scheduler owns the sequences and their pages."""

    is_empty = True

    def __init__(self, encoder: SourceEncoder, generator: AutoregressiveStage, graphs: GraphRegistry) -> None:
        self._encoder, self._generator, self._graphs = encoder, generator, graphs
        limits = generator.scheduler.limits
        self._pages = limits.source_pages
        self._most = min(max(limits.prefill_chunk // encoder.tokens, 1), limits.max_batch, MOST_SOURCES)
        inputs = StepInputs([self._inputs(self._most, ())], generator.steps.slots.pages.device)
        self._runner = StepRunner(graphs, inputs)

    def remove(self, id: int) -> None:
        pass

    def schedule(self) -> list[Batch]:
        waiting = [s for s in self._generator.scheduler.running if s.awaits_source and not s.finished]
        return [_Encoding(self, waiting[: self._most])] if waiting else []

    def warm_ups(self) -> Iterator[WarmUp]:
        return self._runner.warm_ups(map(self._step, range(self._most, 0, -1)))

    def launch(self, staging: StagingBuffers, sequences: Sequence[SequenceState]) -> None:
        for s in sequences:
            self._generator.steps.slots.set_source(staging, s.slot, s.source_pages, s.tokens.inputs[-1])
        self._runner.run(staging, self._step(len(sequences)), sequences)
        for sequence in sequences:
            sequence.awaits_source = False
            sequence.in_flight += 1

    def complete(self, sequences: Sequence[SequenceState]) -> None:
        for sequence in sequences:
            self._generator.scheduler.completed(sequence)

    def _step(self, size: int) -> Step[SequenceState]:
        def work(inputs: Tensors) -> None:
            self._encoder.encode(inputs["sources"], self._generator.steps.caches, inputs["pages"])

        graphed = self._graphs.pays_for(size * self._encoder.tokens)
        return Step(f"the encoding of {size} sources", partial(self._inputs, size), work, graphed)

    def _inputs(self, size: int, sequences: Sequence[SequenceState]) -> Arrays:
        sources = np.zeros((size, *self._encoder.shape), np.float32)
        pages = np.full((size, self._pages), SPARE_PAGE, np.int64)
        for row, sequence in enumerate(sequences):
            sources[row], pages[row] = sequence.request.source, sequence.source_pages
        return {"sources": sources, "pages": pages}


class _Encoding(Batch):
    need = Need.FIRST

    def __init__(self, stage: SourceStage, sequences: Sequence[SequenceState]) -> None:
        self._stage, self._sequences, self.ids = stage, sequences, [sequence.id for sequence in sequences]

    def launch(self, staging: StagingBuffers) -> None:
        self._stage.launch(staging, self._sequences)

    def finish(self, staging: StagingBuffers) -> None:
        try:
            staging.seal()
        except Exception:
            self._stage.complete(self._sequences)
            raise

    def resolve(self, downloads: Downloads) -> list[Result]:
        self._stage.complete(self._sequences)
        return []
