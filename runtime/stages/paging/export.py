"""Has the autoregressive stage compute a prompt, and then gives its keys and values to the caller."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.messages import Encoded, Request, Result
from omnihal.runtime.stages.autoregressive.sequence import KVReservation
from omnihal.runtime.stages.autoregressive.stage import AutoregressiveStage
from omnihal.runtime.stages.paging.stage import PagingStage
from omnihal.runtime.stages.stage import Batch, Downloads, Need


@dataclass(eq=False)
class _Export:
    id: int
    request: Request
    cache_scope: bytes | None
    reservation: KVReservation = field(default_factory=lambda: KVReservation(0))
    launched: int = 0
    """Pages."""
    arrived: NDArray[np.uint8] | None = None
    """[pages, bytes]"""


class ExportStage:
    def __init__(self, generator: AutoregressiveStage, paging: PagingStage) -> None:
        self.generator, self.paging = generator, paging
        self._exports: dict[int, _Export] = {}

    def __contains__(self, id: int) -> bool:
        return id in self._exports

    @property
    def is_empty(self) -> bool:
        return not self._exports

    def add(self, id: int, request: Request, cache_scope: bytes | None) -> None:
        """The request's one output is dropped, but its finite logits validate the pages."""
        export = self._exports[id] = _Export(id, request, cache_scope)
        self.generator.add(id, request, cache_scope, export.reservation)

    def remove(self, id: int) -> None:
        if export := self._exports.pop(id, None):
            self.generator.scheduler.pool.release(export.reservation.pages)

    def start_again(self) -> None:
        """For when the pool has been replaced, with the pages that they held."""
        for export in [export for export in self._exports.values() if export.reservation.pages]:
            self.add(export.id, export.request, export.cache_scope)

    def schedule(self) -> list[Batch]:
        for export in self._exports.values():
            if export.launched < len(export.reservation.pages):
                return [_Exporting(self, export)]
        return []


class _Exporting(Batch):
    need = Need.FIRST

    def __init__(self, stage: ExportStage, export: _Export) -> None:
        self._stage, self._export, self.ids = stage, export, [export.id]
        self._rows = slice(export.launched, export.launched + stage.generator.scheduler.limits.copied_pages)

    def launch(self, staging: StagingBuffers) -> None:
        paging, pages = self._stage.paging, self._export.reservation.pages[self._rows]
        with self._stage.generator.lockstep.together("a copy of a prompt's pages"):
            self._pinned = paging.new_pinned(len(pages))
            try:
                paging.copier.download(staging, pages, list(self._pinned))
            finally:
                paging.copier.await_copies()
        self._export.launched += len(pages)

    def finish(self, staging: StagingBuffers) -> None:
        staging.seal()

    def resolve(self, downloads: Downloads) -> list[Result]:
        export, generator = self._export, self._stage.generator
        if export.id not in self._stage:
            return []
        pages = len(export.reservation.pages)
        if export.arrived is None:
            export.arrived = np.empty((pages, self._pinned.shape[1]), np.uint8)
        export.arrived[self._rows] = self._pinned.numpy()
        if self._rows.stop < pages:
            return []
        # The rest of the last page may hold another request's tokens.
        own = export.arrived.reshape(pages * generator.scheduler.limits.page_size, -1)
        parts = generator.lockstep.share("a prompt's pages", own[: len(export.request.prompt)])
        return [Encoded(export.id, {str(rank): part for rank, part in enumerate(parts)})]
