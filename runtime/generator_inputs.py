"""What the host tells each step of an autoregressive model. No device work."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from omnihal.runtime.generation import Generation
from omnihal.runtime.pipeline import StepShape
from omnihal.runtime.sampler import unmasked_sampler_inputs
from omnihal.runtime.scheduler import Chunk
from omnihal.runtime.step_inputs import Arrays, padded


class GeneratorInputs:
    def __init__(self, shape: StepShape, page_size: int) -> None:
        self._shape, self._page_size = shape, page_size
        self.host_lengths: dict[int, list[int]] = defaultdict(list)
        """By the number of sequences. A graph keeps its list, so each is refilled in place."""

    def prefill(self, size: int, chunks: Sequence[Chunk]) -> Arrays:
        shape, page = self._shape, self._page_size
        arrays = {
            "rows": np.zeros((size, shape.cue_width + shape.output_width), np.int64),
            "positions": np.zeros((size, shape.axes), np.int64),
            "write_at": np.zeros(size, np.int64),
            "visible": np.ones(size, np.int64),
            "owners": padded([chunk.generation.slot for chunk in chunks], 1),
        }
        if shape.vectors:  # Vector 0 is zero, for the rows that have none.
            arrays["vectors"] = np.zeros((min(size, shape.vectors) + 1, shape.hidden), np.float32)
            arrays["vector_of"] = np.zeros(size, np.int64)
        for chunk in chunks:
            rows, index = chunk.generation.rows, np.arange(chunk.start, chunk.end)
            real = slice(size - len(index), None)
            arrays["rows"][real] = rows.inputs[index]
            arrays["positions"][real] = rows.positions[index]
            arrays["write_at"][real] = np.array(chunk.generation.pages)[index // page] * page + index % page
            arrays["visible"][real] = rows.last_visible[index] + 1
            for number, row in enumerate((row for row in rows.vectors if chunk.start <= row < chunk.end), 1):
                arrays["vectors"][number], arrays["vector_of"][row - chunk.end] = rows.vectors[row], number
        return arrays | self._lengths([chunk.end for chunk in chunks], 1)

    def decode(self, size: int, batch: Sequence[Generation]) -> Arrays:
        shape, page = self._shape, self._page_size
        cues, positions = np.zeros((size, shape.cue_width), np.int64), np.zeros((size, shape.axes), np.int64)
        positions[: len(batch), 0] = [g.first_position + g.drawn - 1 for g in batch]
        if batch and shape.cue_width:
            cues[: len(batch)] = [g.cue(g.drawn - 1) for g in batch]
        write_at = padded([g.pages[g.computed // page] * page + g.computed % page for g in batch], size)
        return (
            {"cues": cues, "positions": positions, "write_at": write_at}
            | {"owners": padded([g.slot for g in batch], size)}
            | self._lengths([g.computed + 1 for g in batch], size)
            | unmasked_sampler_inputs(batch, size, shape.samplers)
        )

    def _lengths(self, lengths: list[int], size: int) -> Arrays:
        array = padded(lengths, size, 1)
        self.host_lengths[size][:] = array.tolist()
        return {"lengths": array}
