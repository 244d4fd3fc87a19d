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
        """Each sequence's last `sampled` rows get its settings for sampling, with no penalty.

        The device idles meanwhile, and for so few rows lists are quicker than NumPy's calls.
        """
        ids, positions, write_at, steps = ([0] * (size * each) for each in (rows, rows, rows, sampled))
        page = self._page_size
        for number, (sequence, start, own) in enumerate(runs, 1):
            place, tokens = slice(number * rows - len(own), number * rows), range(start, start + len(own))
            ids[place], positions[place] = own, tokens
            write_at[place] = [sequence.pages[at // page] * page + at % page for at in tokens]
            first = tokens.stop - sampled + 1 - sequence.first_position
            steps[(number - 1) * sampled : number * sampled] = (max(first + at, 0) for at in range(sampled))
        self._host_lengths[size][:] = [run.end if run.ids else 1 for run in runs] + [1] * (size - len(runs))

        arrays = sampler_inputs([run.sequence for run in runs for _ in range(sampled)], size * sampled, 1)
        arrays["slots"].fill(0)
        arrays["penalty"].fill(1)
        return arrays | {
            "step": np.array(steps, np.int64),
            "ids": np.array(ids, np.int64)[:, None],
            "positions": np.array(positions, np.int64)[:, None],
            "write_at": np.array(write_at, np.int64),
            "owners": padded([run.sequence.slot if run.ids else 0 for run in runs], size),
            "lengths": np.array(self._host_lengths[size], np.int64),
        }

    def batch(self, inputs: Tensors, width: int) -> PagedBatch:
        table = self._pages[:, :width].index_select(0, inputs["owners"])
        return PagedBatch(table, inputs["lengths"].int(), inputs["write_at"], self._host_lengths[len(table)])
