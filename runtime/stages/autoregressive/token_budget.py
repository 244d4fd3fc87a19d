"""Shares a step's token budget among the prompts that wait for prefill."""

from collections.abc import Sequence
from typing import NamedTuple

from omnihal.runtime.limits import Limits
from omnihal.runtime.stages.autoregressive.sequence import SequenceState

TOKEN_STEP = 256
"""Large steps are padded to a multiple of this many tokens, so a full one is cut to fit."""


class Chunk(NamedTuple):
    """A run of a sequence's tokens in one step."""

    sequence: SequenceState
    start: int
    end: int

    @property
    def is_last(self) -> bool:
        """An output is sampled from its last token."""
        return self.end >= len(self.sequence.tokens)

    @property
    def is_causal(self) -> bool:
        """It holds no bidirectional block, such as a photo."""
        return self.sequence.tokens.is_causal(self.start, self.end)


def token_budget(limits: Limits, decodes: Sequence[SequenceState], prompts: int, shares_device: bool) -> int:
    """Prompt tokens for one step. Each of them delays the step's decoding sequences.

    So a stream or another model's work keeps the budget small, and other sequences let it grow only with the
    number of prompts.
    """
    budget = limits.prefill_chunk
    if decodes or shares_device:
        streaming = shares_device or any(sequence.request.streamed for sequence in decodes)
        budget = min(budget, limits.paced_chunk * (1 if streaming else prompts))
    return budget - (budget + len(decodes)) % TOKEN_STEP if budget > 2 * TOKEN_STEP else budget


def share_budget(budget: int, prompts: Sequence[SequenceState]) -> list[Chunk]:
    """Half goes to the oldest prompt, so none waits for ever, and the rest to the shortest first.

    A chunk with a bidirectional block runs alone, once its prompt is the oldest. It may exceed the budget.
    """
    oldest = prompts[0]
    shares = {oldest: min(oldest.unfilled, -(-budget // 2))}
    left = budget - shares[oldest]
    for sequence in sorted(prompts, key=lambda each: each.unfilled):
        if not left:
            break
        more = min(left, sequence.unfilled - shares.get(sequence, 0))
        shares[sequence], left = shares.get(sequence, 0) + more, left - more
    chunks = [Chunk(s, s.computed, s.tokens.chunk_end(s.computed, share)) for s, share in shares.items()]
    return [chunk for chunk in chunks if chunk.is_causal] if chunks[0].is_causal else chunks[:1]
