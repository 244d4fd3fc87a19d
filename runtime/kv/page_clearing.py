"""Keeps unwritten KV positions finite, for the attention kernels that read a page to its end."""

from collections.abc import Sequence

import numpy as np

from omnihal.platforms.ops.paged_batch import KVCache
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.execution.snapshot_ring import StagingBuffers


class PageClearer:
    """Such a kernel weighs the values past a sequence's length by zero, and zero times NaN is NaN.

    A page may hold NaN because it is new, or because its last owner failed or was cancelled. So its values
    are zeroed each time a sequence is given it. With no such kernel on offer, nothing is done.
    """

    def __init__(self, caches: Sequence[KVCache], ops: OpTable) -> None:
        needed = ops.reads_whole_pages(caches[0].values.shape[1])
        self._values = [cache.values for cache in caches] if needed else []

    def clear(self, staging: StagingBuffers, pages: Sequence[int]) -> None:
        """Call it before the launch that first writes to these pages."""
        if self._values and pages:
            index = staging.send(np.array(pages, np.int64))
            for values in self._values:
                values.index_fill_(0, index, 0)
