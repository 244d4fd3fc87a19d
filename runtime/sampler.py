"""A step's seeded, on-device sampling: the settings that go up, and the draws that a model makes."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from omnihal.platforms.ops.sampling import Draw, Penalty
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.generation import Generation
from omnihal.runtime.step_inputs import Arrays, padded


def sampler_inputs(batch: Sequence[Generation], size: int, samplers: int) -> Arrays:
    """Padding rows are greedy, and use the spare slot."""
    arrays = {
        "slots": padded([g.slot for g in batch], size),
        "seed": padded([g.seed for g in batch], size),
        "step": padded([g.drawn for g in batch], size),
        "may_stop": padded([g.drawn >= g.request.min_outputs for g in batch], size),
        "faults": padded([], size),
        "penalty": padded([g.request.repetition_penalty for g in batch], size, 1, np.float32),
    }
    for index in range(samplers):
        settings = [g.request.sampling[index] for g in batch]
        arrays[f"temperature{index}"] = padded([s.temperature for s in settings], size, 0, np.float32)
        arrays[f"top_k{index}"] = padded([s.top_k for s in settings], size)
        arrays[f"top_p{index}"] = padded([s.top_p for s in settings], size, 1, np.float32)
    return arrays


def unmasked_sampler_inputs(batch: Sequence[Generation], size: int, samplers: int) -> Arrays:
    """For the draw right after the forward pass. A constrained row draws later, and is padding here."""
    arrays = sampler_inputs(batch, size, samplers)
    if constrained := [row for row, generation in enumerate(batch) if generation.matcher]:
        arrays["slots"][constrained] = arrays["temperature0"][constrained] = 0
    return arrays


class Sampler:
    def __init__(self, ops: OpTable, inputs: Mapping[str, Tensor], seen: Tensor) -> None:
        self._ops, self._inputs = ops, inputs
        self._penalty = Penalty(inputs["penalty"], seen, inputs["slots"])
        self.may_stop = inputs["may_stop"]
        """int64 [rows]: 0 where the model must rule out its stop, else 1."""
        self.faults = inputs["faults"]
        """int64 [rows]: non-finite logits so far in this step."""
        self.logits: Tensor | None = None
        """Those that each row's first id was drawn from, as the model gave them."""

    def draw(
        self, logits: Tensor, codebook: int = 0, sampler: int = 0, allowed: Tensor | None = None
    ) -> Tensor:
        """Id number `codebook` of each row's output. The repetition penalty applies to the first."""
        inputs = self._inputs
        if codebook == 0:
            self.logits = logits
        settings = (inputs[f"{name}{sampler}"] for name in ("temperature", "top_k", "top_p"))
        draw = Draw._make((*settings, inputs["seed"], inputs["step"], self.faults))
        return self._ops.sample(logits, draw, codebook, self._penalty if codebook == 0 else None, allowed)
