"""The draws of constrained generations. They come after the forward pass, which runs as masks are made."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.grammars import mask_words
from omnihal.runtime.graph_registry import GraphRegistry, powers_of_two
from omnihal.runtime.kept_rows import Span
from omnihal.runtime.sampler import Sampler, sampler_inputs
from omnihal.runtime.slot_table import SlotTable
from omnihal.runtime.snapshot_ring import Lease
from omnihal.runtime.stage import Step, StepRunner
from omnihal.runtime.step_inputs import Arrays, StepInputs, Tensors, padded


class MaskedDraws:
    def __init__(self, ops: OpTable, graphs: GraphRegistry, slots: SlotTable, logits: Tensor) -> None:
        """`logits` are the kept ones."""
        self._ops, self._graphs, self._slots, self._logits = ops, graphs, slots, logits
        (most, vocabulary), device = logits.shape, logits.device
        self._sizes = powers_of_two(1, most)
        # Padding rows read what is left here, so no row is ever without an allowed id.
        self._masks = torch.full((most, mask_words(vocabulary)), -1, dtype=torch.int32, device=device)
        bits = [1 << bit for bit in range(31)] + [-(1 << 31)]
        self._bits = torch.tensor(bits, dtype=torch.int32, device="cpu").to(device)
        self.runner = StepRunner(graphs, StepInputs([self._inputs(most, ())], device))

    def draw(self, lease: Lease, spans: Sequence[Span]) -> None:
        """Every earlier output of these generations must have reached its matcher."""
        masks = np.concatenate([span.generation.mask for span in spans])
        lease.upload(self._masks.view(-1)[: len(masks)], masks)
        self.runner.run(lease, self._step(self._graphs.bucket(len(spans), self._sizes)), spans)

    def all_steps(self) -> Iterator[Step[Span]]:
        return map(self._step, reversed(self._sizes))

    def _step(self, size: int) -> Step[Span]:
        return Step(f"{size} masked draws", partial(self._inputs, size), self._work)

    def _work(self, inputs: Tensors) -> None:
        logits = self._logits.index_select(0, inputs["logits_of"])
        size, vocabulary = logits.shape
        allowed = (self._masks[:size, :, None] & self._bits).view(size, -1)[:, :vocabulary] != 0
        sampler = Sampler(self._ops, inputs, self._slots.seen)
        self._slots.record(inputs["slots"], sampler.draw(logits, allowed=allowed)[:, None], sampler.faults)

    def _inputs(self, size: int, spans: Sequence[Span]) -> Arrays:
        batch = [span.generation for span in spans]
        return sampler_inputs(batch, size, 1) | {
            "step": padded([len(generation.outputs) for generation in batch], size),
            "logits_of": padded([span.logits_row for span in spans], size),
        }
