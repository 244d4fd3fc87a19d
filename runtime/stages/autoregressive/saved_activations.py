"""Saves what a step leaves in its graph's memory, for the requests that have more work to do on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnihal.runtime.layers.pipeline import Autoregressive
from omnihal.runtime.stages.autoregressive.grammars import mask_words
from omnihal.runtime.stages.autoregressive.sequence import SequenceState
from omnihal.runtime.stages.autoregressive.token_budget import Chunk


class Activations(NamedTuple):
    """What a forward pass leaves, with a row for each token."""

    hidden: Tensor
    routes: list[Tensor]
    """The chosen experts, for each layer that has them."""


@dataclass(frozen=True)
class Span:
    """One sequence's saved positions in a step."""

    sequence: SequenceState
    rows: range
    """In the saved hidden states, and in the extra outputs that are computed from them."""
    start: int
    """The first one's index among the sequence's tokens."""
    logits_row: int | None
    """In the saved logits, if an output is sampled from the last position."""
    masked: bool
    """That output is sampled under a mask."""
    output: int
    """That output's index."""
    mask: NDArray[np.int32] | None = None
    """Stands in for the sequence's own mask, where the position follows a draft."""

    @property
    def samples(self) -> range:
        return range(0) if self.logits_row is None else range(self.logits_row, self.logits_row + 1)

    @property
    def prompt_rows(self) -> range:
        """Those that a token of the prompt follows."""
        return self.rows if self.logits_row is None else self.rows[:-1]


class SavedActivations:
    """The copies are made outside the graphs, so a step costs nothing more where no request asks."""

    def __init__(self, model: Autoregressive, most_tokens: int, max_batch: int) -> None:
        shape, dtype, device = model.shape, model.attention.dtype, model.attention.device
        self.hidden = torch.zeros(most_tokens, shape.hidden, dtype=dtype, device=device)
        self.logits = torch.zeros(max_batch, shape.vocabulary, dtype=dtype, device=device)
        self.kept = torch.zeros(max_batch, mask_words(shape.vocabulary), dtype=torch.int32, device=device)
        """By the row of the logits: the ids that a sample was drawn among, laid out as a mask."""
        self.routes: Tensor | None = None
        """Made when a request first asks for them."""
        self.spans: list[Span] = []
        self._used_rows = self._used_logits = 0

    def begin_step(self) -> None:
        self.spans, self._used_rows, self._used_logits = [], 0, 0

    def save_decodes(self, decodes: Sequence[SequenceState], left: Activations) -> list[Span]:
        """`left` starts with their tokens. Those that save activations come first among them."""
        spans = [self._add(s, s.computed, 1, samples=True) for s in decodes if s.saves_activations]
        self._save_tokens(spans, left, len(spans))
        return spans

    def save_chunk(self, chunk: Chunk, left: Activations, end: int) -> None:
        """The chunk's tokens end at row `end`. Those that were saved before a preemption are left out."""
        sequence = chunk.sequence
        options, start = sequence.request.output_options, max(chunk.start, sequence.first_needed)
        if start < chunk.end and (options.of_prompt or sequence.saves_activations):
            span = self._add(sequence, start, chunk.end - start, chunk.is_last)
            self._save_tokens([span], left, end, options.prompt_logprobs is not None)

    def save_checked(
        self,
        sequence: SequenceState,
        masks: Sequence[NDArray[np.int32]],
        left: Activations,
        logits: Tensor,
        end: int,
    ) -> list[Span]:
        """A span for each of the outputs that a check of drafts may give. Their rows end at `end`."""
        spans = []
        for ahead, mask in enumerate(masks):
            span = self._add(sequence, sequence.computed + ahead, 1, samples=True)
            spans.append(replace(span, masked=True, output=span.output + ahead, mask=mask))
        self._save_tokens(spans, left, end)
        self.save_logits(spans, logits[end - len(spans) : end])
        return spans

    def save_logits(self, spans: Sequence[Span], logits: Tensor) -> None:
        """`logits` starts with a row for each of these neighbouring spans."""
        if any(span.masked or span.sequence.request.output_options.logprobs is not None for span in spans):
            self.logits[spans[0].logits_row :][: len(spans)].copy_(logits[: len(spans)])

    def _save_tokens(self, spans: Sequence[Span], left: Activations, end: int, scored: bool = False) -> None:
        """For neighbouring spans, whose tokens end at row `end` of `left`."""
        if not spans:
            return
        options = [span.sequence.request.output_options for span in spans]
        to = slice(spans[0].rows.start, spans[-1].rows.stop)
        rows = slice(end - (to.stop - to.start), end)
        if scored or any(each.hidden_states for each in options):
            self.hidden[to].copy_(left.hidden[rows])
        if any(each.routed_experts for each in options):
            routes = torch.stack([ids[rows] for ids in left.routes], 1)
            if self.routes is None:
                self.routes = routes.new_zeros(len(self.hidden), *routes.shape[1:], dtype=torch.int32)
            self.routes[to].copy_(routes)

    def _add(self, sequence: SequenceState, start: int, count: int, samples: bool) -> Span:
        rows, logits_row = range(self._used_rows, self._used_rows + count), self._used_logits
        self._used_rows, self._used_logits = rows.stop, logits_row + samples
        masked = samples and sequence.is_masked
        span = Span(sequence, rows, start, logits_row if samples else None, masked, sequence.sampled)
        self.spans.append(span)
        return span
