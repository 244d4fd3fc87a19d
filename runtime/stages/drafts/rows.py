"""What the host tells a pass in which each sequence brings a few tokens. No device work."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from omnihal.platforms.ops.paged_batch import PagedBatch
from omnihal.runtime.execution.step_inputs import Arrays, Tensors, padded
from omnihal.runtime.stages.autoregressive.sampler_inputs import sampler_inputs
from omnihal.runtime.stages.autoregressive.sequence import SequenceState


class Rows(NamedTuple):
    """A run of a sequence's tokens. With no ids it only keeps the sequence's place in the batch."""

    sequence: SequenceState
    start: int
    ids: Sequence[int]

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class RowInputs:
    """Equal rows, padded at the front, because every platform can capture attention over those."""

    def __init__(self, pages: Tensor, page_size: int) -> None:
        """`pages` is the slot table's."""
        self._pages, self._page_size = pages, page_size
        self._host_lengths: dict[int, list[int]] = defaultdict(list)  # A graph keeps its list.

    def arrays(self, size: int, rows: int, runs: Sequence[Rows], sampled: int) -> Arrays:
        """Each sequence's last `sampled` rows get its settings for sampling, with no penalty."""
        ids, positions, write_at = np.zeros((3, size, rows), np.int64)
        page = self._page_size
        for index, run in enumerate(runs):
            own, tokens = (index, slice(rows - len(run.ids), rows)), range(run.start, run.end)
            ids[own], positions[own] = run.ids, tokens
            write_at[own] = [run.sequence.pages[at // page] * page + at % page for at in tokens]
        self._host_lengths[size][:] = [run.end if run.ids else 1 for run in runs] + [1] * (size - len(runs))

        sequences = [run.sequence for run in runs]
        arrays = {name: each.repeat(sampled) for name, each in sampler_inputs(sequences, size, 1).items()}
        prompts = padded([sequence.first_position for sequence in sequences], size)
        arrays["step"] = (positions[:, rows - sampled :] + 1 - prompts[:, None]).clip(min=0).ravel()
        arrays["slots"][:], arrays["penalty"][:] = 0, 1
        return arrays | {
            "ids": ids.reshape(-1, 1),
            "positions": positions.reshape(-1, 1),
            "write_at": write_at.ravel(),
            "owners": padded([run.sequence.slot if run.ids else 0 for run in runs], size),
            "lengths": np.array(self._host_lengths[size], np.int64),
        }

    def batch(self, inputs: Tensors, width: int) -> PagedBatch:
        table = self._pages[:, :width].index_select(0, inputs["owners"])
        return PagedBatch(table, inputs["lengths"].int(), inputs["write_at"], self._host_lengths[len(table)])
