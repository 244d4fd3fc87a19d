"""The device's state for each running generation. Slot 0 is spare: padding and warm-up write there."""

import numpy as np
import torch
from torch import Tensor

from omnihal.runtime.generation import Generation
from omnihal.runtime.page_pool import SPARE_PAGE
from omnihal.runtime.pipeline import StepShape
from omnihal.runtime.settings import Limits
from omnihal.runtime.snapshot_ring import Lease


class SlotTable:
    """Holds what depends on outputs that the host has yet to see, and what is too large to send each step."""

    def __init__(self, shape: StepShape, limits: Limits, device: torch.device) -> None:
        slots = limits.max_batch + 1
        self.pages = torch.full((slots, limits.table_width), SPARE_PAGE, dtype=torch.int32, device=device)
        self.results = torch.zeros(slots, shape.output_width + 1, dtype=torch.int64, device=device)
        """The last output, and then its count of non-finite logits."""
        self.seen = torch.zeros(slots, shape.vocabulary, dtype=torch.bool, device=device)

    def record(self, slots: Tensor, outputs: Tensor, faults: Tensor) -> None:
        self.results.index_copy_(0, slots, torch.cat([outputs, faults[:, None]], 1))

    def update(self, lease: Lease, generation: Generation) -> None:
        """Sends what has changed since the generation's last launch."""
        known, pages, request = generation.pages_on_device, generation.pages, generation.request
        if known == 0 and request.repetition_penalty != 1:  # At 1, what an earlier request left is harmless.
            seen = np.zeros(self.seen.shape[1], np.bool_)
            seen[request.penalised] = True
            seen[[output[0] for output in generation.outputs]] = True
            lease.upload(self.seen[generation.slot], seen)
        if known < len(pages):
            lease.upload(self.pages[generation.slot, known : len(pages)], np.array(pages[known:], np.int32))
            generation.pages_on_device = len(pages)
