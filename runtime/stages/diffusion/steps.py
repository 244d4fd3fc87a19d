"""The device work of the diffusion stage: one denoising step of one or more samples."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnihal.platforms.ops.op import LARGEST_BUCKET
from omnihal.platforms.ops.paged_batch import KVCache, PagedBatch
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.diffusion_request import DenoisingStep, DiffusionRequest
from omnihal.runtime.distributed.lockstep import Lockstep
from omnihal.runtime.distributed.ranks import Group
from omnihal.runtime.execution.graph_registry import GraphRegistry, bucket_sizes
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.execution.step import Step, StepRunner, WarmUp
from omnihal.runtime.execution.step_inputs import Arrays, StepInputs, Tensors
from omnihal.runtime.kv.page_pool import SPARE_PAGE
from omnihal.runtime.layers.pipeline import Pipeline
from omnihal.runtime.limits import Limits
from omnihal.runtime.tokens import Ints

GRAPH_TOKENS = (128, 256, 512, 768, 1024)
"""Of each branch in a graph. The last also bounds a whole graph: a larger step keeps the device busy."""
GRAPH_BRANCHES = 4


class Branch(NamedTuple):
    """A prefix in its pages. The sample's keys and values go after it, anew at each step."""

    pages: Sequence[int]
    prefix_length: int
    positions: Ints
    """Of the sample's tokens."""


class Denoising(NamedTuple):
    """One sample's part in a launch."""

    sample: Tensor
    step: DenoisingStep
    branches: Sequence[Branch]


class DiffusionSteps:
    def __init__(
        self,
        pipeline: Pipeline,
        caches: Sequence[KVCache],
        ops: OpTable,
        graphs: GraphRegistry,
        limits: Limits,
        group: Group,
        lockstep: Lockstep,
    ) -> None:
        """The ranks of `group` take each sample's branches in turn."""
        assert pipeline.diffusion is not None
        self.model, self._attention, self._caches = pipeline.diffusion, pipeline.generator.attention, caches
        self._ops, self._graphs, self._limits = ops, graphs, limits
        self._group, self._lockstep = group, lockstep
        self._host_lengths: dict[int, list[int]] = defaultdict(list)  # By the number of branches.
        dtype, device, most = self._attention.dtype, self._attention.device, GRAPH_TOKENS[-1]
        self._x = torch.zeros(most, self.model.shape.hidden, dtype=dtype, device=device)
        self._runner = StepRunner(graphs, StepInputs([self._inputs(GRAPH_BRANCHES, most, ())], device))

    def least_bytes(self, request: DiffusionRequest) -> int:
        """For a step, on the rank that has the most branches."""
        return request.tokens * -(-request.most_branches // self._group.size) * self.model.row_bytes

    def run(self, staging: StagingBuffers, batch: Sequence[Denoising]) -> list[tuple[Tensor, Tensor | None]]:
        """For samples of one shape: each one's next sample, and a preview if its step has one."""
        model, rank, ranks = self.model, self._group.rank, self._group.size
        with self._lockstep.together("a step's branches"):  # A rank that has none waits at its end.
            predictions = [
                torch.zeros(len(step.branches), *sample.shape, dtype=sample.dtype, device=sample.device)
                for sample, step, _ in batch
            ]
            inputs, branches, results = [], [], []
            for (sample, step, own), predicted in zip(batch, predictions, strict=True):
                if mine := range(rank, len(step.branches), ranks):
                    inputs += [model.embed(sample, step.settings)] * len(mine)
                    branches += [own[step.branches[index]] for index in mine]
                    results += [predicted[index] for index in mine]
            if inputs:
                for result, hidden in zip(results, self._forward(staging, inputs, branches), strict=True):
                    result.copy_(model.predict(hidden, result.shape))
        return [
            model.advance(sample, self._group.sum(predicted), step.settings, step.preview)
            for (sample, step, _), predicted in zip(batch, predictions, strict=True)
        ]

    def warm_ups(self) -> Iterator[WarmUp]:
        """They capture the graphs, settle the other steps' kernels on one layer, and use the spare page."""
        for size in reversed(GRAPH_TOKENS):
            for count in range(GRAPH_BRANCHES, 0, -1):
                if self._graph_size(count, size) == size:
                    yield partial(self._runner.run, step=self._step(count, size), items=())
        yield self._run_example
        for tokens in bucket_sizes(1, min(LARGEST_BUCKET, self._limits.max_context)):
            most = max(
                self.model.most_branches,
                min(self._limits.batched_picture_tokens // tokens, self._limits.max_batch),
            )
            yield from (partial(self._run_blank, tokens, count) for count in bucket_sizes(1, most))

    def _forward(self, staging: StagingBuffers, inputs: list[Tensor], branches: list[Branch]) -> list[Tensor]:
        """Each branch's hidden states, from its embedded tokens."""
        tokens, count = len(inputs[0]), len(inputs)
        if (size := self._graph_size(count, tokens)) is None:
            return list(self._run_eagerly(staging, torch.cat(inputs), branches, self._caches).split(tokens))
        rows = [slice(end - tokens, end) for end in range(size, count * size + 1, size)]
        for own, x in zip(rows, inputs, strict=True):
            self._x[own].copy_(x)
        hidden = self._runner.run(staging, self._step(count, size), branches).left
        return [hidden[own] for own in rows]

    def _graph_size(self, count: int, tokens: int) -> int | None:
        """None for a step with no graph. One with a graph attends under a mask, which needs a kernel."""
        size = next((size for size in GRAPH_TOKENS if size >= tokens), None)
        if size is None or count > GRAPH_BRANCHES or count * size > GRAPH_TOKENS[-1] or self._group.size > 1:
            return None
        spec = self._attention.spec(count, size, self._limits.page_size, causal=False)
        graphs = self._graphs
        return size if graphs.enabled and graphs.pays_for(size) and self._ops.follows_length(spec) else None

    def _step(self, count: int, size: int) -> Step[Branch]:
        def work(inputs: Tensors) -> Tensor:
            pages = inputs["table"].int(), inputs["lengths"].int(), inputs["write_at"]
            batch = PagedBatch(*pages, self._host_lengths[count], inputs["visible"].int())
            return self.model.forward(self._x[: count * size], inputs["positions"], self._caches, batch)

        return Step(f"denoising {count} branches of {size} tokens", partial(self._inputs, count, size), work)

    def _run_eagerly(
        self, staging: StagingBuffers, x: Tensor, branches: Sequence[Branch], caches: Sequence[KVCache]
    ) -> Tensor:
        arrays = self._inputs(len(branches), len(x) // len(branches), branches)
        table, lengths, visible = (
            staging.send(arrays[n].astype(np.int32)) for n in ("table", "lengths", "visible")
        )
        write_at, host_lengths = staging.send(arrays["write_at"]), arrays["lengths"].tolist()
        batch = PagedBatch(table, lengths, write_at, host_lengths, visible, whole=True)
        return self.model.forward(x, staging.send(arrays["positions"]), caches, batch)

    def _inputs(self, count: int, size: int, branches: Sequence[Branch]) -> Arrays:
        """Each branch is padded at the front."""
        page = self._limits.page_size
        table = np.full((count, self._limits.table_width), SPARE_PAGE, np.int64)
        write_at, lengths = np.zeros((count, size), np.int64), np.ones(count, np.int64)
        positions = np.zeros((count, size, self.model.shape.axes), np.int64)
        for at, branch in enumerate(branches):
            index = branch.prefix_length + np.arange(len(branch.positions))
            table[at, : len(branch.pages)], lengths[at] = branch.pages, index[-1] + 1
            write_at[at, -len(index) :] = table[at, index // page] * page + index % page
            positions[at, -len(index) :] = branch.positions
        self._host_lengths[count][:] = lengths.tolist()
        arrays = {"table": table, "lengths": lengths, "visible": lengths.repeat(size)}
        return arrays | {"write_at": write_at.reshape(-1), "positions": positions.reshape(count * size, -1)}

    def _blank_branch(self, tokens: int) -> Branch:
        pages = [SPARE_PAGE] * self._limits.pages_for(tokens)
        return Branch(pages, 0, np.zeros((tokens, self.model.shape.axes), np.int64))

    def _run_example(self, staging: StagingBuffers) -> None:
        shape, step = self.model.example
        self.run(
            staging, [Denoising(staging.send(np.zeros(shape, np.float32)), step, [self._blank_branch(1)])]
        )

    def _run_blank(self, tokens: int, count: int, staging: StagingBuffers) -> None:
        x = torch.zeros(count * tokens, self._x.shape[1], dtype=self._x.dtype, device=self._x.device)
        self._run_eagerly(staging, x, [self._blank_branch(tokens)] * count, self._caches[:1])
