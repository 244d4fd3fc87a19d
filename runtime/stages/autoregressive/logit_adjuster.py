"""Applies `logit_bias` and the presence and frequency penalties, from what it keeps for each slot."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from omnihal.platforms.ops.sampling import Penalty
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.execution.step_inputs import Arrays, Tensors, padded
from omnihal.runtime.messages import MOST_BIASES, Adjustments
from omnihal.runtime.stages.autoregressive.sequence import SequenceState


class LogitAdjuster:
    """The device counts the outputs, so a step need not wait for the host to see the one before."""

    def __init__(self, seen: Tensor) -> None:
        """`seen` is the slot table's."""
        self._seen, slots, device = seen, len(seen), seen.device
        self._counts = torch.zeros(seen.shape, dtype=torch.float32, device=device)
        self._bias_ids = torch.zeros(slots, MOST_BIASES, dtype=torch.int64, device=device)
        self._biases = torch.zeros(slots, MOST_BIASES, dtype=torch.float32, device=device)

    def fill_slot(self, staging: StagingBuffers, sequence: SequenceState) -> None:
        """For a sequence that has just been admitted. After a preemption it has outputs already."""
        slot, bias = sequence.slot, _adjustments(sequence).bias
        staging.upload(self._bias_ids[slot], padded(list(bias), MOST_BIASES))
        staging.upload(self._biases[slot], padded(list(bias.values()), MOST_BIASES, 0, np.float32))
        row = self._counts[slot].zero_()
        if sequence.outputs:
            ids, counts = np.unique([output[0] for output in sequence.outputs], return_counts=True)
            row.index_copy_(0, staging.send(ids), staging.send(counts.astype(np.float32)))

    @staticmethod
    def inputs(batch: Sequence[SequenceState], size: int) -> Arrays:
        adjustments = [_adjustments(sequence) for sequence in batch]
        return {
            "presence": padded([each.presence for each in adjustments], size, 0, np.float32),
            "frequency": padded([each.frequency for each in adjustments], size, 0, np.float32),
        }

    def adjust(self, logits: Tensor, inputs: Tensors) -> Tensor:
        """In vLLM's order, which has the repetition penalty in the middle. It may overwrite `logits`.

        The result is float32, since a 16-bit logit would round a small penalty away.
        """
        slots = inputs["slots"]
        bias = self._bias_ids.index_select(0, slots), self._biases.index_select(0, slots)
        scores = Penalty(inputs["penalty"], self._seen, slots).apply(logits.float().scatter_add_(1, *bias))
        counts = self._counts.index_select(0, slots)
        scores.addcmul_(counts, inputs["frequency"][:, None], value=-1)
        return scores.addcmul_(counts.clamp(max=1), inputs["presence"][:, None], value=-1)

    def count(self, slots: Tensor, ids: Tensor) -> None:
        counts, places = self._counts.view(-1), slots * self._counts.shape[1] + ids
        counts.index_copy_(0, places, counts.index_select(0, places) + 1)


def _adjustments(sequence: SequenceState) -> Adjustments:
    assert sequence.request.adjustments is not None
    return sequence.request.adjustments
