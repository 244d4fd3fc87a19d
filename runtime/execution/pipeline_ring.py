"""Staging buffers for a pipeline. Only its last stage has real outputs, which the other ranks receive."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from omnihal.platforms import Platform, Stream
from omnihal.runtime.distributed.lockstep import Lockstep
from omnihal.runtime.execution.snapshot_ring import Place, SnapshotRing, StagingBuffers, StepOutput


class _Receiving(StagingBuffers):
    def __init__(self, platform: Platform, compute: Stream, copies: Stream, lockstep: Lockstep) -> None:
        super().__init__(platform, compute, copies)
        self._lockstep, self._expects = lockstep, False

    def seal(self, outputs: Sequence[StepOutput] = (), places: Sequence[Place] = ()) -> None:
        super().seal()
        self._expects = bool(places)

    def has_completed(self) -> bool:
        """Later stages have yet to run it, so the loop goes on to fill the pipeline."""
        return False

    def collect(self) -> list[list[NDArray[Any]]]:
        nothing = super().collect()
        return self._lockstep.await_sent_back() if self._expects else nothing


class _Sending(StagingBuffers):
    """It sends as soon as it sees a launch complete: the first stage is waiting to launch those sequences."""

    def __init__(
        self,
        platform: Platform,
        compute: Stream,
        copies: Stream,
        lockstep: Lockstep,
        unsent: "deque[_Sending]",
    ) -> None:
        super().__init__(platform, compute, copies)
        self._lockstep, self._unsent = lockstep, unsent
        self._sent: list[list[NDArray[Any]]] = []

    def seal(self, outputs: Sequence[StepOutput] = (), places: Sequence[Place] = ()) -> None:
        super().seal(outputs, places)
        self._unsent.append(self)
        while self._unsent and self._unsent[0].has_completed():
            self._unsent.popleft()._send()

    def collect(self) -> list[list[NDArray[Any]]]:
        while self in self._unsent:
            self._unsent.popleft()._send()
        return self._sent

    def _send(self) -> None:
        self._sent = super().collect()
        if self._sent:
            self._lockstep.send_back(self._sent)


class PipelineRing(SnapshotRing):
    """A launch in flight for each stage."""

    def __init__(self, platform: Platform, stages: int, lockstep: Lockstep, is_last_rank: bool) -> None:
        shared = platform, platform.current_stream(), platform.stream(), lockstep
        unsent: deque[_Sending] = deque()
        self.depth = stages
        self._buffers = [
            _Sending(*shared, unsent) if is_last_rank else _Receiving(*shared) for _ in range(stages)
        ]
