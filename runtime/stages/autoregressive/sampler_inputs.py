"""Each sequence's sampling settings, as the arrays that `Sampler` reads on the device."""

from collections.abc import Sequence

import numpy as np

from omnihal.runtime.execution.step_inputs import Arrays, padded
from omnihal.runtime.stages.autoregressive.sequence import SequenceState


def sampler_inputs(batch: Sequence[SequenceState], size: int, samplers: int) -> Arrays:
    """Padding rows are greedy, and use the spare slot."""
    arrays = {
        "slots": padded([s.slot for s in batch], size),
        "seed": padded([s.seed for s in batch], size),
        "step": padded([s.sampled for s in batch], size),
        "may_stop": padded([s.sampled >= s.min_outputs for s in batch], size),
        "faults": padded([], size),
        "penalty": padded([s.request.repetition_penalty for s in batch], size, 1, np.float32),
    }
    for index in range(samplers):
        settings = [s.request.sampling[index] for s in batch]
        arrays[f"temperature{index}"] = padded([s.temperature for s in settings], size, 0, np.float32)
        arrays[f"top_k{index}"] = padded([s.top_k for s in settings], size)
        arrays[f"top_p{index}"] = padded([s.top_p for s in settings], size, 1, np.float32)
    return arrays


def unmasked_sampler_inputs(batch: Sequence[SequenceState], size: int, samplers: int) -> Arrays:
    """For sampling right after the forward pass. A masked sequence samples later, and is padding here."""
    arrays = sampler_inputs(batch, size, samplers)
    if constrained := [row for row, sequence in enumerate(batch) if sequence.is_masked]:
        arrays["slots"][constrained] = arrays["temperature0"][constrained] = 0
    return arrays
