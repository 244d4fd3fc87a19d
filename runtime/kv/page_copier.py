"""Copies whole pages between the device and pinned memory, without making the host wait."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from omnihal.platforms import Platform
from omnihal.platforms.ops.paged_batch import KVCache
from omnihal.runtime.execution.snapshot_ring import StagingBuffers


class PageCopier:
    """A page lies in two tensors for each layer. A buffer on the device gathers it, so that it is one copy.

    On the host a page is uint8, and holds [tokens, layers, keys and values, heads, head_dim]. So pages of any
    size join into the same bytes. Each call takes up to `most` pages, in order with the device's other work.
    """

    def __init__(self, platform: Platform, caches: Sequence[KVCache], most: int) -> None:
        self._halves = [half for cache in caches for half in (cache.keys, cache.values)]
        like = self._halves[0]
        self._buffer = like.new_empty((most, like.shape[1], len(self._halves), *like.shape[2:]))
        self.page_bytes = self._buffer[0].nbytes
        self._compute, self._copies = platform.current_stream(), platform.stream()
        self._computed, self._copied = platform.event(), platform.event()
        self._compute.record(self._computed)

    def download(self, staging: StagingBuffers, pages: Sequence[int], targets: Sequence[Tensor]) -> None:
        """Later launches may write to the pages, and run beside the copy."""
        index, gathered = staging.send(np.array(pages, np.int64)), self._buffer[: len(pages)]
        self.await_copies()
        for number, half in enumerate(self._halves):
            gathered[:, :, number].copy_(half.index_select(0, index))
        self._compute.record(self._computed)
        self._copies.wait(self._computed)
        for page, target in zip(gathered, targets, strict=True):
            self._copies.copy(_shaped(target, page), page)

    def upload(self, staging: StagingBuffers, pages: Sequence[int], sources: Sequence[Tensor]) -> None:
        """The copy runs beside earlier launches, and later ones see the pages."""
        index, gathered = staging.send(np.array(pages, np.int64)), self._buffer[: len(pages)]
        self._copies.wait(self._computed)
        try:
            for page, source in zip(gathered, sources, strict=True):
                self._copies.copy(page, _shaped(source, page))
        finally:
            self.await_copies()
        try:
            for number, half in enumerate(self._halves):
                half.index_copy_(0, index, gathered[:, :, number])
        finally:
            self._compute.record(self._computed)

    def await_copies(self) -> None:
        """Holds the device's later work, and so the end of this launch, until every copy so far is done."""
        self._copies.record(self._copied)
        self._compute.wait(self._copied)


def _shaped(pinned: Tensor, page: Tensor) -> Tensor:
    return pinned.view(page.dtype).view(page.shape)
