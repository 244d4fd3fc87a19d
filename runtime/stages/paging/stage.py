"""Saves the pages that leave the device, and restores pages in place of computing them."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from omnihal.platforms import Platform
from omnihal.platforms.errors import describe
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.kv.page_copier import PageCopier
from omnihal.runtime.messages import Result
from omnihal.runtime.stages.autoregressive.sequence import SequenceState
from omnihal.runtime.stages.autoregressive.stage import AutoregressiveStage
from omnihal.runtime.stages.stage import Batch, Downloads, Need

Run = tuple[SequenceState, range]
"""Some of a sequence's pages, by their indices in it."""


class PagingStage:
    """It holds nothing: the scheduler owns the sequences and the pages. A copy that fails costs only time."""

    is_empty = True

    def __init__(
        self, generator: AutoregressiveStage, platform: Platform, fallbacks: Fallbacks, places: list[Tensor]
    ) -> None:
        """`places` is the host tier's memory."""
        self._generator, self._scheduler = generator, generator.scheduler
        self._platform, self._fallbacks, self._places = platform, fallbacks, places

    @cached_property
    def copier(self) -> PageCopier:
        """An engine that copies no page has none."""
        return PageCopier(self._platform, self._generator.steps.caches, self._scheduler.limits.copied_pages)

    def release_copier(self) -> None:
        """For an idle device."""
        vars(self).pop("copier", None)

    def new_pinned(self, pages: int) -> Tensor:
        """uint8 [pages, bytes], for one launch of a transfer."""
        return self._platform.allocate_pinned((pages, self.copier.page_bytes), torch.uint8)

    def remove(self, id: int) -> None:
        pass

    def schedule(self) -> list[Batch]:
        """A long prefix takes several batches, between which the other sequences may run."""
        if not self._scheduler.restoring:
            return []
        runs, room = [], self._scheduler.limits.copied_pages
        for sequence, restore in self._scheduler.restoring.items():
            if indices := range(restore.next, restore.end)[:room]:
                runs.append((sequence, indices))
                room -= len(indices)
        return [_Restoring(self, runs)]

    def save(self, staging: StagingBuffers) -> None:
        """Comes before each launch, which may write to the pages that have been evicted."""
        if not self._places:
            return
        host = self._scheduler.host
        if not (host.unsaved or self._scheduler.restoring):
            self._keep_ahead()
        if host.unsaved:
            try:
                if self._attempt("a copy of pages to the host", partial(self._save_all, staging)):
                    host.unsaved.clear()
            finally:
                host.drop_unsaved()

    def restore(self, staging: StagingBuffers, runs: list[Run], keep: list[Tensor]) -> None:
        """`keep` gains the pinned memory that must last until the launch completes."""
        given: list[int] = []

        def upload() -> None:
            sources = [self._sources(*run, keep) for run in runs]
            pages = [s.pages[i] for (s, at), own in zip(runs, sources, strict=True) for i in at[: len(own)]]
            if pages:
                self.copier.upload(staging, pages, [source for own in sources for source in own])
            given.extend(map(len, sources))

        if not self._attempt("a copy of pages to the device", upload):
            given = [0] * len(runs)
        for (sequence, indices), count in zip(runs, given, strict=True):
            self._scheduler.restored(sequence, count, goes_on=count == len(indices))

    def _sources(self, sequence: SequenceState, indices: range, keep: list[Tensor]) -> list[Tensor]:
        """There are fewer if a page never reached the host."""
        if (parts := self._scheduler.restoring[sequence].transferred) is None:
            keys = sequence.page_keys[indices.start : indices.stop]
            return [self._places[place - 1] for place in self._scheduler.host.pool.match(keys)]
        size, own = self._scheduler.limits.page_size, parts[self._generator.lockstep.rank]
        keep.append(pinned := self.new_pinned(len(indices)))
        pinned.numpy()[:] = own[indices.start * size : indices.stop * size].reshape(pinned.shape)
        return list(pinned)

    def _keep_ahead(self) -> None:
        """Saves the pages that are next to be evicted, once they fill a copy.

        Decoding would otherwise pay for two kernels a layer at every step, to save a page or two.
        """
        limits, host = self._scheduler.limits, self._scheduler.host
        horizon = min(max(limits.pages_for(limits.prefill_chunk), limits.copied_pages), host.pool.total // 4)
        soon = [each for each in self._scheduler.pool.next_evicted(horizon) if each[1] not in host.pool]
        if len(soon) >= (count := min(limits.copied_pages, horizon // 2)):
            for page, key in soon[:count]:
                host.keep(page, key)

    def _save_all(self, staging: StagingBuffers) -> None:
        most, unsaved = self._scheduler.limits.copied_pages, self._scheduler.host.unsaved
        pages, targets = list(unsaved.values()), [self._places[place - 1] for place in unsaved]
        for start in range(0, len(pages), most):
            self.copier.download(staging, pages[start : start + most], targets[start : start + most])

    def _attempt(self, subject: str, copy: Callable[[], None]) -> bool:
        """Whether it was launched on every rank."""
        try:
            with self._generator.lockstep.together(subject):
                copy()
        except Exception as error:
            self._fallbacks.report(subject, f"{describe(error)}; they are computed again")
            return False
        return True


class _Restoring(Batch):
    need = Need.FIRST

    def __init__(self, stage: PagingStage, runs: list[Run]) -> None:
        self._stage, self._runs, self.ids = stage, runs, [sequence.id for sequence, _ in runs]
        self._pinned: list[Tensor] = []

    def launch(self, staging: StagingBuffers) -> None:
        self._stage.restore(staging, self._runs, self._pinned)

    def finish(self, staging: StagingBuffers) -> None:
        staging.seal()

    def resolve(self, downloads: Downloads) -> list[Result]:
        return []
