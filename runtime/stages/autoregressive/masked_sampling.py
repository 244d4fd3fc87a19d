"""Sampling for constrained sequences. It follows the forward pass, which runs while the masks are made."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.execution.graph_registry import GraphRegistry, bucket_sizes
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.execution.step import Step, StepRunner, WarmUp
from omnihal.runtime.execution.step_inputs import Arrays, StepInputs, Tensors, padded
from omnihal.runtime.kv.slot_table import SlotTable
from omnihal.runtime.layers.sampler import Sampler
from omnihal.runtime.stages.autoregressive.grammars import mask_words
from omnihal.runtime.stages.autoregressive.logit_adjuster import LogitAdjuster
from omnihal.runtime.stages.autoregressive.sampler_inputs import sampler_inputs
from omnihal.runtime.stages.autoregressive.saved_activations import SavedActivations, Span

_LOWEST = float(np.finfo(np.float32).min)


class _Kind(NamedTuple):
    """Each kind of row has steps of its own, so that it pays only for what it uses."""

    min_p: bool
    """The step works out which ids are left to sample among, as `kept_tokens` needs too."""
    adjusted: bool


class MaskedSampling:
    def __init__(
        self, ops: OpTable, graphs: GraphRegistry, slots: SlotTable, saved: SavedActivations
    ) -> None:
        self._ops, self._graphs, self._slots, self._saved = ops, graphs, slots, saved
        most, vocabulary, device = len(slots.seen) - 1, saved.logits.shape[1], saved.logits.device
        self._sizes = bucket_sizes(1, most)
        # Padding rows read what is left here, so no row is ever without an allowed id.
        self._masks = torch.full((most, mask_words(vocabulary)), -1, dtype=torch.int32, device=device)
        self._sent: list[NDArray[np.int32] | None] = [None] * most
        """What each row of `_masks` holds. No mask is changed in place."""
        self.adjuster = LogitAdjuster(slots.seen)
        bits = [1 << bit for bit in range(31)] + [-(1 << 31)]
        self._bits = torch.tensor(bits, dtype=torch.int32, device="cpu").to(device)
        self._runner = StepRunner(graphs, StepInputs([self._inputs(most, _Kind(True, True), ())], device))

    def sample(self, staging: StagingBuffers, spans: Sequence[Span]) -> None:
        """No sequence's mask may be stale."""
        by_kind = defaultdict(list)
        for span in spans:
            request = span.sequence.request
            truncates = bool(request.sampling[0].min_p) or request.output_options.kept_tokens
            by_kind[truncates, bool(request.adjustments)].append(span)
        for key, rows in by_kind.items():
            kind = _Kind(*key)
            sizes = self._sizes_for(kind)
            for block in (rows[start : start + sizes[-1]] for start in range(0, len(rows), sizes[-1])):
                self._send_masks(staging, [s.sequence.mask if s.mask is None else s.mask for s in block])
                step = self._step(self._graphs.bucket(len(block), sizes), kind)
                allowed = self._runner.run(staging, step, block).left
                if any(span.sequence.request.output_options.kept_tokens for span in block):
                    self._save_kept(staging, block, allowed)

    def warm_ups(self) -> Iterator[WarmUp]:
        kinds = [_Kind(min_p, adjusted) for adjusted in (False, True) for min_p in (False, True)]
        return self._runner.warm_ups(
            self._step(size, kind) for kind in kinds for size in reversed(self._sizes_for(kind))
        )

    def _send_masks(self, staging: StagingBuffers, masks: list[NDArray[np.int32]]) -> None:
        if any(map(operator.is_not, masks, self._sent)):
            words = np.concatenate(masks)
            staging.upload(self._masks.view(-1)[: len(words)], words)
            self._sent[: len(masks)] = masks

    def _save_kept(self, staging: StagingBuffers, spans: Sequence[Span], allowed: Tensor) -> None:
        kept, count = self._saved.kept, len(spans)
        flags = kept.new_zeros(count, kept.shape[1], 32)
        flags.view(count, -1)[:, : allowed.shape[1]].copy_(allowed[:count])
        rows = staging.send(np.array([span.logits_row for span in spans], np.int64))
        kept.index_copy_(0, rows, (flags * self._bits).sum(-1).int())

    def _sizes_for(self, kind: _Kind) -> list[int]:
        """A sort or an adjustment takes several times the logits' memory, so it runs on a part of the batch
        at a time. Adjustments skip every other size, which keeps their warm-up short."""
        sizes = self._sizes[:5] if kind.min_p else self._sizes[:7] if kind.adjusted else self._sizes
        return [*sizes[:-1:2], sizes[-1]] if kind.adjusted else sizes

    def _step(self, size: int, kind: _Kind) -> Step[Span]:
        name = f"{size} masked samples" + " with min_p" * kind.min_p + ", adjusted" * kind.adjusted
        return Step(name, partial(self._inputs, size, kind), partial(self._work, kind))

    def _work(self, kind: _Kind, inputs: Tensors) -> Tensor:
        """Leaves the ids that each row was allowed."""
        logits = self._saved.logits.index_select(0, inputs["logits_of"])
        size, vocabulary = logits.shape
        allowed = (self._masks[:size, :, None] & self._bits).view(size, -1)[:, :vocabulary] != 0
        if kind.adjusted:  # That includes the repetition penalty.
            logits = self.adjuster.adjust(logits, inputs)
            inputs = inputs | {"penalty": torch.ones_like(inputs["penalty"])}
        if kind.min_p:  # As in transformers, it comes after top-k and top-p, which leaves them nothing to do.
            scores = Sampler(self._ops, inputs, self._slots.seen).truncated_scores(logits, allowed)
            allowed = scores >= inputs["log_min_p"][:, None]
            inputs = inputs | {"top_p0": torch.ones_like(inputs["top_p0"])}
        sampler = Sampler(self._ops, inputs, self._slots.seen)
        ids = sampler.sample(logits, allowed=allowed)
        self._slots.record(inputs["slots"], ids[:, None], sampler.faults)
        if kind.adjusted:
            self.adjuster.count(inputs["slots"], ids)
        return allowed

    def _inputs(self, size: int, kind: _Kind, spans: Sequence[Span]) -> Arrays:
        batch = [span.sequence for span in spans]
        min_ps = [sequence.request.sampling[0].min_p for sequence in batch]
        floors = [math.log(min_p) if min_p else _LOWEST for min_p in min_ps]
        arrays = sampler_inputs(batch, size, 1) | {
            "step": padded([span.output for span in spans], size),
            "logits_of": padded([span.logits_row for span in spans], size),
            "log_min_p": padded(floors, size, 0, np.float32),
        }
        return arrays | self.adjuster.inputs(batch, size) if kind.adjusted else arrays
