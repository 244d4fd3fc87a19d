"""What the host tells each forward pass of an autoregressive model. No device work."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from omnihal.runtime.execution.step_inputs import Arrays, padded
from omnihal.runtime.layers.pipeline import StepShape
from omnihal.runtime.stages.autoregressive.sampler_inputs import unmasked_sampler_inputs
from omnihal.runtime.stages.autoregressive.scheduler import Schedule
from omnihal.runtime.stages.autoregressive.sequence import SequenceState
from omnihal.runtime.stages.autoregressive.token_budget import Chunk
from omnihal.runtime.tokens import Ints


class PackedShape(NamedTuple):
    """A packed step's places. One more prompt follows these, and holds the padding tokens."""

    tokens: int
    decodes: int
    prompts: int


class ForwardInputs:
    """`owners` are the sequences' slots. Padding belongs to the spare slot, and writes to the spare page."""

    def __init__(self, shape: StepShape, page_size: int) -> None:
        self._shape, self._page_size = shape, page_size
        self.host_lengths: dict[int, list[int]] = defaultdict(list)
        self.host_offsets: dict[int, list[int]] = defaultdict(list)
        """Both by the number of sequences. A graph keeps its lists, so each is refilled in place."""

    def decode(self, size: int, decodes: Sequence[SequenceState]) -> Arrays:
        arrays = self._blank(size, self._shape.streamed_width)
        self._put_decodes(arrays, decodes)
        arrays["owners"] = padded([s.slot for s in decodes], size)
        arrays["lengths"] = self._lengths([s.computed + 1 for s in decodes], size)
        return arrays | unmasked_sampler_inputs(decodes, size, self._shape.samplers)

    def prefill(self, size: int, chunks: Sequence[Chunk]) -> Arrays:
        """For one chunk, padded at the front."""
        arrays = self._blank_prompts(size, prompts=1) | {"visible": np.ones(size, np.int64)}
        for sequence, start, end in chunks:
            self._put_chunks(arrays, chunks, size - (end - start))
            arrays["visible"][start - end :] = sequence.tokens.last_visible[start:end] + 1
        arrays["owners"] = padded([chunk.sequence.slot for chunk in chunks], 1)
        arrays["last"] = padded([size - 1], 1)
        return arrays | {"lengths": self._lengths([chunk.end for chunk in chunks], 1)}

    def packed(self, shape: PackedShape, schedules: Sequence[Schedule]) -> Arrays:
        decodes, chunks = schedules[0] if schedules else ([], [])
        arrays = self._blank_prompts(shape.tokens, shape.prompts)
        self._put_decodes(arrays, decodes)
        self._put_chunks(arrays, chunks, len(decodes))

        def in_places(of_decodes: list[int], of_chunks: list[int], unused: int) -> list[int]:
            gaps = [unused] * (shape.decodes - len(decodes)), [unused] * (shape.prompts - len(chunks))
            return of_decodes + gaps[0] + of_chunks + gaps[1]

        size, slots = shape.decodes + shape.prompts + 1, [s.slot for s in decodes]
        counts = in_places([1] * len(decodes), [chunk.end - chunk.start for chunk in chunks], 0)
        offsets = self.host_offsets[size]
        offsets[:] = [0, *itertools.accumulate(counts), shape.tokens]
        lengths = in_places([s.computed + 1 for s in decodes], [chunk.end for chunk in chunks], 1)
        return arrays | {
            "fed_from": padded(slots, shape.tokens),
            "owners": padded(in_places(slots, [chunk.sequence.slot for chunk in chunks], 0), size),
            "lengths": self._lengths(lengths, size),
            "offsets": np.array(offsets, np.int64),
            "last": np.maximum(np.array(offsets[1:-1], np.int64) - 1, 0),
        }

    def _blank(self, tokens: int, width: int) -> Arrays:
        return {
            "ids": np.zeros((tokens, width), np.int64),
            "positions": np.zeros((tokens, self._shape.axes), np.int64),
            "write_at": np.zeros(tokens, np.int64),
        }

    def _blank_prompts(self, tokens: int, prompts: int) -> Arrays:
        shape = self._shape
        arrays = self._blank(tokens, shape.streamed_width + shape.output_width)
        if shape.vectors:  # Vector 0 is zero, for the tokens that have none.
            arrays["vectors"] = np.zeros((min(tokens, prompts * shape.vectors) + 1, shape.hidden), np.float32)
            arrays["vector_of"] = np.zeros(tokens, np.int64)
        return arrays

    def _put_decodes(self, arrays: Arrays, decodes: Sequence[SequenceState]) -> None:
        """Their ids lack the last output, which only the device may know yet."""
        count, page, width = len(decodes), self._page_size, self._shape.streamed_width
        arrays["positions"][:count, 0] = [s.first_position + s.sampled - 1 for s in decodes]
        arrays["write_at"][:count] = [s.pages[s.computed // page] * page + s.computed % page for s in decodes]
        if decodes and width:
            arrays["ids"][:count, :width] = [s.next_streamed_token() for s in decodes]

    def _put_chunks(self, arrays: Arrays, chunks: Sequence[Chunk], at: int) -> None:
        page, numbers = self._page_size, itertools.count(1)
        for sequence, start, end in chunks:
            tokens, index, rows = sequence.tokens, np.arange(start, end), slice(at, at + end - start)
            arrays["ids"][rows] = tokens.inputs[start:end]
            arrays["positions"][rows] = tokens.positions[start:end]
            arrays["write_at"][rows] = np.array(sequence.pages)[index // page] * page + index % page
            for token, vector in tokens.vectors.items():
                if start <= token < end:
                    arrays["vector_of"][at + token - start] = number = next(numbers)
                    arrays["vectors"][number] = vector
            at = rows.stop

    def _lengths(self, lengths: list[int], size: int) -> Ints:
        self.host_lengths[size][:] = lengths + [1] * (size - len(lengths))
        return np.array(self.host_lengths[size], np.int64)
