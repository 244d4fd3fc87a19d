"""The device's state for each running sequence. Slot 0 is spare: padding and warm-up write there."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.kv.page_pool import SPARE_PAGE
from omnihal.runtime.layers.pipeline import StepShape
from omnihal.runtime.limits import Limits
from omnihal.runtime.tokens import Ints


class SlotTable:
    """Holds what depends on outputs that the host has yet to see, and what is too large to send each step."""

    def __init__(self, shape: StepShape, limits: Limits, dtype: torch.dtype, device: torch.device) -> None:
        slots, self.source_pages = limits.max_batch + 1, limits.source_pages
        self.pages = torch.full((slots, limits.request_pages), SPARE_PAGE, dtype=torch.int32, device=device)
        """A sequence's own pages follow those of its source, if it has one."""
        self.results = torch.zeros(slots, shape.output_width + 1, dtype=torch.int64, device=device)
        """The last output, and then its count of non-finite logits."""
        self.seen = torch.zeros(slots, shape.vocabulary, dtype=torch.bool, device=device)
        self.hidden = torch.zeros(slots, shape.hidden, dtype=dtype, device=device)
        """The last hidden state of a step that held prompts, until it is sampled from."""

    def last_outputs(self, slots: Tensor) -> Tensor:
        return self.results[:, :-1].index_select(0, slots)

    def record(self, slots: Tensor, outputs: Tensor, faults: Tensor) -> None:
        self.results.index_copy_(0, slots, torch.cat([outputs, faults[:, None]], 1))

    def set_last_outputs(self, staging: StagingBuffers, by_slot: Mapping[int, Ints]) -> None:
        rows = np.pad(np.array(list(by_slot.values())), ((0, 0), (0, 1)))  # With no faults.
        self.results.index_copy_(0, staging.send(np.array(list(by_slot), np.int64)), staging.send(rows))

    def set_seen(self, staging: StagingBuffers, slot: int, ids: Ints) -> None:
        """Replaces the ids that the repetition penalty applies to."""
        seen = np.zeros(self.seen.shape[1], np.bool_)
        seen[ids] = True
        staging.upload(self.seen[slot], seen)

    def set_source(self, staging: StagingBuffers, slot: int, pages: Sequence[int], last_input: Ints) -> None:
        """The prompt's last token stands as the last output, until there is one."""
        staging.upload(self.pages[slot, : self.source_pages], np.array(pages, np.int32))
        staging.upload(self.results[slot, :-1], last_input)

    def add_pages(self, staging: StagingBuffers, changes: Sequence[tuple[int, int, Sequence[int]]]) -> None:
        """Each change has a slot, how many of its pages the table has, and all of its pages."""
        width, flat = self.pages.shape[1], self.pages.view(-1)[self.source_pages :]
        places = [slot * width + at for slot, known, pages in changes for at in range(known, len(pages))]
        new = np.array([page for _, known, pages in changes for page in pages[known:]], np.int32)
        if len(changes) == 1:
            staging.upload(flat[places[0] : places[-1] + 1], new)
        else:
            flat.index_copy_(0, staging.send(np.array(places, np.int64)), staging.send(new))
