"""The device work of the iterative stage. It has no graphs: sizes vary, and arithmetic bounds a step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from omnihal.platforms.ops.op import LARGEST_BUCKET
from omnihal.platforms.ops.paged_batch import KVCache, PagedBatch
from omnihal.runtime.graph_registry import powers_of_two
from omnihal.runtime.lockstep import Lockstep
from omnihal.runtime.page_pool import SPARE_PAGE
from omnihal.runtime.pipeline import Iterative
from omnihal.runtime.ranks import Group
from omnihal.runtime.refinement import Pass, Refinement
from omnihal.runtime.rows import Ints
from omnihal.runtime.settings import Limits
from omnihal.runtime.snapshot_ring import Lease


@dataclass(frozen=True)
class Branch:
    """A prefix in its pages. The sample's keys and values go after it, anew at each step."""

    pages: Sequence[int]
    prefix_rows: int
    positions: Ints
    """Of the sample's rows."""


class IterativeSteps:
    def __init__(
        self, model: Iterative, caches: Sequence[KVCache], limits: Limits, group: Group, lockstep: Lockstep
    ) -> None:
        self.model, self._caches, self._limits = model, caches, limits
        self._group, self._lockstep = group, lockstep

    def least_bytes(self, request: Refinement) -> int:
        """For a step, on the rank that has the most branches."""
        branches = max(len(step.branches) for step in request.steps)
        return request.rows * -(-branches // self._group.size) * self.model.row_bytes

    def run(
        self, lease: Lease, sample: Tensor, step: Pass, branches: Sequence[Branch]
    ) -> tuple[Tensor, Tensor | None]:
        """The next sample, and a preview if the step has one. The ranks take the step's branches in turn."""
        mine = range(self._group.rank, len(step.branches), self._group.size)
        with self._lockstep.together("a step's branches"):  # A rank that has none waits at its end.
            predictions = torch.zeros(
                len(step.branches), *sample.shape, dtype=sample.dtype, device=sample.device
            )
            if mine:
                x = self.model.embed(sample, step.settings)
                hidden = self._forward(lease, x, [branches[step.branches[i]] for i in mine], self._caches)
                for index, rows in zip(mine, hidden.split(len(x)), strict=True):
                    predictions[index].copy_(self.model.predict(rows, sample.shape))
        return self.model.advance(sample, self._group.sum(predictions), step.settings, step.preview)

    def warm_ups(self) -> Iterator[Callable[[Lease], None]]:
        """They settle the kernels of every bucket on one layer, and touch only the spare page."""
        yield self._run_example
        for rows in powers_of_two(1, min(LARGEST_BUCKET, self._limits.max_context)):
            for count in range(1, self.model.most_branches + 1):
                yield partial(self._run_blank, rows, count)

    def _blank_branch(self, rows: int) -> Branch:
        pages = [SPARE_PAGE] * self._limits.pages_for(rows)
        return Branch(pages, 0, np.zeros((rows, self.model.shape.axes), np.int64))

    def _run_example(self, lease: Lease) -> None:
        shape, step = self.model.example
        self.run(lease, lease.send(np.zeros(shape, np.float32)), step, [self._blank_branch(1)])

    def _run_blank(self, rows: int, count: int, lease: Lease) -> None:
        like = self._caches[0].keys
        x = torch.zeros(rows, self.model.shape.hidden, dtype=like.dtype, device=like.device)
        self._forward(lease, x, [self._blank_branch(rows)] * count, self._caches[:1])

    def _forward(
        self, lease: Lease, x: Tensor, branches: Sequence[Branch], caches: Sequence[KVCache]
    ) -> Tensor:
        rows, page = len(x), self._limits.page_size
        table = np.full((len(branches), self._limits.table_width), SPARE_PAGE, np.int32)
        for row, branch in zip(table, branches, strict=True):
            row[: len(branch.pages)] = branch.pages
        index = np.array([branch.prefix_rows for branch in branches], np.int64)[:, None] + np.arange(rows)
        write_at = np.take_along_axis(table, index // page, 1).astype(np.int64) * page + index % page
        lengths = (index[:, -1] + 1).astype(np.int32)
        batch = PagedBatch(
            lease.send(table),
            lease.send(lengths),
            lease.send(write_at.reshape(-1)),
            lengths.tolist(),
            lease.send(lengths.repeat(rows)),
            whole=True,
        )
        positions = lease.send(np.concatenate([branch.positions for branch in branches]))
        return self.model.forward(torch.cat([x] * len(branches)), positions, caches, batch)
