"""Keeps what a step leaves in its graph's memory, for the requests that have more work to do on it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from omnihal.runtime.generation import Generation
from omnihal.runtime.pipeline import Autoregressive


@dataclass(frozen=True)
class Span:
    """One generation's positions in a launch."""

    generation: Generation
    rows: range
    """In the kept hidden states, and in what is read from them."""
    start: int
    """The first one's index among the generation's rows."""
    logits_row: int | None
    """In the kept logits, if an output is drawn from the last position."""

    @property
    def prompt_rows(self) -> range:
        """Those that a row of the prompt follows."""
        return self.rows if self.logits_row is None else self.rows[:-1]


class KeptRows:
    """The copies are made outside the graphs, so a step costs nothing more where no request asks."""

    def __init__(self, model: Autoregressive, longest_chunk: int, max_batch: int) -> None:
        shape, dtype, device = model.shape, model.attention.dtype, model.attention.device
        self.hidden = torch.zeros(max(longest_chunk, max_batch), shape.hidden, dtype=dtype, device=device)
        self.logits = torch.zeros(max_batch, shape.vocabulary, dtype=dtype, device=device)

    def keep_prefill(self, generation: Generation, start: int, end: int, hidden: Tensor) -> list[Span]:
        """`hidden` ends with the chunk's rows. Those that were read before a preemption are left out."""
        wanted, start = generation.request.wanted, max(start, generation.first_unread)
        if start >= end or not (wanted.of_prompt or generation.needs_draw_kept):
            return []
        if wanted.of_prompt:
            self.hidden[: end - start].copy_(hidden[start - end :])
        return [Span(generation, range(end - start), start, 0 if end == len(generation.rows) else None)]

    def keep_decode(self, group: Sequence[Generation], at: int, hidden: Tensor, logits: Tensor) -> list[Span]:
        """`group` has the step's first rows. They are kept from row `at` on."""
        if any(g.request.wanted.hidden_states for g in group):
            self.hidden[at : at + len(group)].copy_(hidden[: len(group)])
        self.keep_logits(group, at, logits)
        return [Span(g, range(row, row + 1), g.computed, row) for row, g in enumerate(group, at)]

    def keep_logits(self, group: Sequence[Generation], at: int, logits: Tensor) -> None:
        if any(g.matcher or g.request.wanted.logprobs is not None for g in group):
            self.logits[at : at + len(group)].copy_(logits[: len(group)])
