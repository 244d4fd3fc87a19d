"""The sizes that an autoregressive model's steps are padded to, so that a few graphs serve them all."""

from collections.abc import Iterator, Sequence

from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.execution.graph_registry import GraphRegistry, bucket_sizes
from omnihal.runtime.layers.pipeline import AttentionShape
from omnihal.runtime.limits import Limits
from omnihal.runtime.stages.autoregressive.inputs import PackedShape
from omnihal.runtime.stages.autoregressive.sequence import SequenceState
from omnihal.runtime.stages.autoregressive.token_budget import TOKEN_STEP

BATCH_STEP = 64
FEWEST_TOKENS, MOST_TOKENS = 16, 2048
"""Of a graph with prompt tokens. A larger step keeps the device busy while the host launches it."""
SMALLEST_CONTEXT = 64
MOST_PADDING = 4096
"""Cached tokens. Attending over this many costs about as much as reading the weights for another step."""


class Buckets:
    def __init__(
        self, attention: AttentionShape, ops: OpTable, graphs: GraphRegistry, limits: Limits
    ) -> None:
        self._attention, self._ops, self._graphs, self._limits = attention, ops, graphs, limits
        self.batches = bucket_sizes(1, limits.max_batch, BATCH_STEP)
        self.prefills = self._token_buckets(min(limits.prefill_chunk, limits.max_context))
        self.packed = self._token_buckets(limits.prefill_chunk + limits.max_batch) if limits.packs else []
        self._widths = bucket_sizes(limits.pages_for(SMALLEST_CONTEXT), limits.table_width)

    def _token_buckets(self, most: int) -> list[int]:
        most = min(most, MOST_TOKENS)
        small = bucket_sizes(FEWEST_TOKENS, min(most, 2 * TOKEN_STEP), TOKEN_STEP // 2)
        sizes = sorted({*small, *bucket_sizes(2 * TOKEN_STEP, most, TOKEN_STEP)})
        return [size for size in sizes if self._graphs.enabled and self._graphs.pays_for(size)]

    def batch(self, sequences: int) -> int:
        return self._graphs.bucket(sequences, self.batches)

    def prefill(self, tokens: int) -> int | None:
        """None where the chunk runs with no graph."""
        return next((size for size in self.prefills if size >= tokens), None)

    def packed_shape(self, tokens: int, prompts: int = 0) -> PackedShape | None:
        """None where the step runs with no graph, as it does wherever packed attention has no kernel."""
        most = self._limits.max_batch
        for size in self.packed:
            # An unused place for a prompt costs the attention kernel a little, so most graphs have few.
            places = min(most, size, size if size == self.packed[-1] else max(size // 32, 8))
            if size >= tokens and places >= prompts:
                packs = self._ops.packs(self._attention.packed_spec(size, self._limits.page_size))
                return PackedShape(size, min(size, most), places) if packs else None
        return None

    def width(self, context: int, sequences: int, rows: int, causal: bool = True) -> int:
        """The page table's width for an equal-row step. Reference attention costs in proportion to it."""
        if self._follows_length(sequences, rows, causal) and self._graphs.enabled:
            return self._limits.table_width
        return self._graphs.bucket(self._limits.pages_for(context), self._widths)

    def widths(self, sequences: int, rows: int) -> list[int]:
        """All that `width` can give for a graph, the widest first."""
        contexts = [width * self._limits.page_size for width in self._widths] if self._graphs.enabled else [1]
        return sorted({self.width(context, sequences, rows) for context in contexts}, reverse=True)

    def decode_groups(self, decodes: Sequence[SequenceState]) -> Iterator[Sequence[SequenceState]]:
        """Splits a batch, longest first, where attention would charge each sequence for the longest."""
        start = 0
        if not self._follows_length(self.batch(len(decodes)), 1):
            for index, sequence in enumerate(decodes):
                longest = decodes[start].computed
                saved = (longest - sequence.computed) * (len(decodes) - index)
                if saved > MOST_PADDING and longest > 2 * sequence.computed:
                    yield decodes[start:index]
                    start = index
        yield decodes[start:]

    def _follows_length(self, sequences: int, rows: int, causal: bool = True) -> bool:
        return self._ops.follows_length(self._attention.spec(sequences, rows, self._limits.page_size, causal))
