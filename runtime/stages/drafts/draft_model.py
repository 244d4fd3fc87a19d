"""Drafts from a smaller model. Its keys and values lie in caches of its own, under the same page numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

import torch

from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.distributed.lockstep import Lockstep
from omnihal.runtime.execution.graph_registry import GraphRegistry, bucket_sizes
from omnihal.runtime.execution.snapshot_ring import Place, StagingBuffers, StepOutput
from omnihal.runtime.execution.step import Step, StepRunner, WarmUp
from omnihal.runtime.execution.step_inputs import StepInputs, Tensors
from omnihal.runtime.layers.pipeline import DraftGenerator
from omnihal.runtime.layers.sampler import Sampler
from omnihal.runtime.limits import Limits
from omnihal.runtime.messages import Result
from omnihal.runtime.stages.autoregressive.buckets import Buckets
from omnihal.runtime.stages.autoregressive.sequence import SequenceState
from omnihal.runtime.stages.autoregressive.steps import AutoregressiveSteps
from omnihal.runtime.stages.drafts.drafter import TrackRecord, ids_from
from omnihal.runtime.stages.drafts.rows import RowInputs, Rows
from omnihal.runtime.stages.stage import Batch, Downloads

_OPENING_ROWS = 2
"""After a check that accepted every draft, the model has yet to read the last of them and the next output."""
_SMALLEST_CHUNK = 16
_LEAST_COST, _MOST_COST = 0.1, 0.4
"""A small model's step is bound by its launches. One that is hardly smaller is tried all the same."""


@dataclass
class _Reader:
    """How far the draft model has followed a sequence."""

    record: TrackRecord = field(default_factory=TrackRecord)
    pages: list[int] | None = None
    """The sequence's own list. A preemption gives it another, and then nothing has been read."""
    read: int = 0
    """Of the sequence's tokens."""
    guess: list[int] = field(default_factory=list)
    """All but its last id have been read too."""
    turn: int = 0
    """How many outputs the sequence had when the model last ran for it."""


class DraftModel:
    """It reads a sequence only when drafts are wanted, so it costs nothing while they do not pay.

    It samples with the request's own noise, which makes both models choose alike wherever they nearly agree.
    """

    def __init__(
        self,
        draft: DraftGenerator,
        target: AutoregressiveSteps,
        ops: OpTable,
        graphs: GraphRegistry,
        limits: Limits,
        batches: list[int],
    ) -> None:
        self._model, self._target, self._ops, self._graphs = draft.generator, target, ops, graphs
        self._limits, self._batches = limits, batches
        self.cost = min(max(draft.relative_size, _LEAST_COST), _MOST_COST)
        attention = self._model.attention
        self._caches = attention.allocate(limits.pages + 1, limits.page_size)
        for cache in self._caches if ops.reads_whole_pages(limits.page_size) else ():
            cache.values.zero_()
        self._chunks = bucket_sizes(_SMALLEST_CHUNK, max(limits.paced_chunk, _SMALLEST_CHUNK))
        self._buckets = Buckets(attention, ops, graphs, limits)
        self._rows = RowInputs(target.slots.pages, limits.page_size)
        most, device = max(batches[-1] * _OPENING_ROWS, self._chunks[-1]), attention.device
        self._runner = StepRunner(graphs, StepInputs([self._rows.arrays(most, 1, (), 1)], device))
        self._seen = torch.zeros(1, self._model.shape.vocabulary, dtype=torch.bool, device=device)
        self._last = torch.zeros(batches[-1], 1, dtype=torch.int64, device=device)
        self.guesses = torch.zeros(batches[-1], limits.draft_tokens, dtype=torch.int64, device=device)
        self._readers: WeakKeyDictionary[SequenceState, _Reader] = WeakKeyDictionary()
        self._page_keys: dict[int, bytes] = {}
        """Of the cached prefixes' pages that this model has filled too."""

    def chances(self, sequence: SequenceState, most: int) -> list[float]:
        reader = self._readers.get(sequence) or self._readers.setdefault(sequence, _Reader())
        return [reader.record.chance(sequence.outputs)] * most

    def prepare(self, counts: Mapping[SequenceState, int], lockstep: Lockstep) -> Batch | None:
        due = {s: count for s, count in counts.items() if self._readers[s].turn < len(s.outputs)}
        return _Guessing(self, due, lockstep) if due else None

    def guess(self, sequence: SequenceState) -> list[int]:
        reader = self._readers[sequence]
        return reader.guess if reader.turn == len(sequence.outputs) else []

    def launch(self, staging: StagingBuffers, counts: Mapping[SequenceState, int]) -> list[int]:
        """Gives how many guesses each sequence gets. One with much left to read gets none yet."""
        self._target.update_slots(staging, list(counts))
        budget, openings = self._chunks[-1], []
        for sequence in counts:
            reader, known = self._resume(sequence), sequence.computed + 1
            if known - reader.read > _OPENING_ROWS and budget:
                chunk = self._read(sequence, min(known - 1, reader.read + budget))
                self._run(staging, 1, self._graphs.bucket(len(chunk.ids), self._chunks), [chunk], False)
                budget -= len(chunk.ids)
            openings.append(
                self._read(sequence, known if known - reader.read <= _OPENING_ROWS else reader.read)
            )
        given = [count if run.ids else 0 for run, count in zip(openings, counts.values(), strict=True)]
        size = self._graphs.bucket(len(counts), self._batches)
        for position in range(max(given)):
            later = [  # The device supplies their ids.
                Rows(run.sequence, run.end + position - 1, [0] * (position < count))
                for run, count in zip(openings, given, strict=True)
            ]
            self._run(staging, size, 1 if position else _OPENING_ROWS, later if position else openings, True)
            self.guesses[:, position : position + 1].copy_(self._last)
        return given

    def take(self, sequence: SequenceState, guess: list[int]) -> None:
        reader = self._readers[sequence]
        reader.guess = reader.record.guess = guess

    def warm_ups(self) -> Iterator[WarmUp]:
        shapes = [(1, rows, False) for rows in reversed(self._chunks)]
        shapes += [(size, rows, True) for size in reversed(self._batches) for rows in (_OPENING_ROWS, 1)]
        return self._runner.warm_ups(
            self._step(size, rows, width, samples)
            for size, rows, samples in shapes
            for width in self._buckets.widths(size, rows)
        )

    def _resume(self, sequence: SequenceState) -> _Reader:
        """Counts as read what the sequence has kept of the last guess, or a prefix that another has read."""
        reader = self._readers[sequence]
        if reader.pages is sequence.pages:
            for id, output in zip(reader.guess[:-1], sequence.outputs[reader.turn : -1], strict=False):
                if id != output.item(0):
                    break
                reader.read += 1
        else:
            reader.pages, reader.read = sequence.pages, 0
            for page, key in zip(sequence.pages, sequence.page_keys, strict=False):
                if self._page_keys.get(page) != key:
                    break
                reader.read += self._limits.page_size
        reader.guess, reader.turn = [], len(sequence.outputs)
        return reader

    def _read(self, sequence: SequenceState, end: int) -> Rows:
        """The next tokens to run. A padded vocabulary may have ids that this model lacks."""
        reader, size, last = self._readers[sequence], self._limits.page_size, self._model.shape.vocabulary - 1
        start, reader.read = reader.read, end
        for index in range(start // size, self._limits.pages_for(end)):
            is_keyed = index < min(len(sequence.page_keys), end // size)
            self._page_keys[sequence.pages[index]] = sequence.page_keys[index] if is_keyed else b""
        return Rows(sequence, start, [min(id, last) for id in ids_from(sequence, start, end)])

    def _run(
        self, staging: StagingBuffers, size: int, rows: int, runs: Sequence[Rows], samples: bool
    ) -> None:
        width = self._buckets.width(max(run.end for run in runs), size, rows)
        self._runner.run(staging, self._step(size, rows, width, samples), runs)

    def _step(self, size: int, rows: int, width: int, samples: bool) -> Step[Rows]:
        def work(inputs: Tensors) -> None:
            x = self._model.embed(self._last[:size] if samples and rows == 1 else inputs["ids"])
            hidden = self._model.forward(
                x, inputs["positions"], self._caches, self._rows.batch(inputs, width)
            )
            if samples:
                sampler = Sampler(self._ops, inputs, self._seen)
                self._last[:size].copy_(self._model.choose(hidden[rows - 1 :: rows].contiguous(), sampler))

        name = f"the draft model's {'guess after' if samples else 'reading of'} {size} x {rows} tokens"
        return Step(f"{name} over {width} pages", partial(self._rows.arrays, size, rows, sampled=1), work)


class _Guessing(Batch):
    hurry = True

    def __init__(self, model: DraftModel, counts: Mapping[SequenceState, int], lockstep: Lockstep) -> None:
        self._model, self._counts, self._lockstep = model, counts, lockstep
        self.ids = [sequence.id for sequence in counts]

    def launch(self, staging: StagingBuffers) -> None:
        self._given = self._model.launch(staging, self._counts)

    def finish(self, staging: StagingBuffers) -> None:
        staging.seal([StepOutput(self._model.guesses, "request")], list(map(Place, range(len(self._given)))))

    def resolve(self, downloads: Downloads) -> list[Result]:
        """Each rank runs the whole draft model, and another kernel or card may round it differently."""
        own = [guess[:count].tolist() for count, (guess,) in zip(self._given, downloads, strict=True)]
        for sequence, guess in zip(self._counts, self._lockstep.follow("the guesses", own), strict=True):
            self._model.take(sequence, guess)
        return []
