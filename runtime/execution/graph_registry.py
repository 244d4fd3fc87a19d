"""The owner of all graphs."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from omnihal.platforms import Graph, Platform
from omnihal.platforms.errors import describe
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.distributed.lockstep import SINGLE, Lockstep

Work = Callable[[], Any]
"""Device work that reads and writes only tensors which outlive it, so graphs replay in any order.

It may return tensors that it made. They lie in the graphs' shared memory, and hold until any other work runs.
"""


class Run(NamedTuple):
    replayed: bool
    left: Any
    """What the work returns."""


@dataclass(frozen=True)
class _Recording:
    graph: Graph
    preludes: list[Callable[[], None]]
    left: Any


def bucket_sizes(smallest: int, largest: int, most_apart: int = sys.maxsize) -> list[int]:
    """Sizes that double from `smallest`, or grow by `most_apart` if that is less, and end with `largest`."""
    sizes = [smallest]
    while sizes[-1] < largest:
        sizes.append(sizes[-1] + min(sizes[-1], most_apart))
    return [*sizes[:-1], largest]


class GraphRegistry:
    def __init__(
        self,
        platform: Platform,
        ops: OpTable,
        fallbacks: Fallbacks,
        enabled: bool,
        lockstep: Lockstep = SINGLE,
    ) -> None:
        self._platform, self._ops, self._fallbacks, self._lockstep = platform, ops, fallbacks, lockstep
        self.enabled = enabled and platform.info.graphs
        self._most_rows = platform.info.graph_rows
        self._recordings: dict[str, _Recording | None] = {}  # None where the capture failed.
        self.replays = self.eager_decode_steps = 0

    def bucket(self, size: int, buckets: list[int]) -> int:
        """The size to pad to. Eager work needs no padding."""
        return next((bucket for bucket in buckets if bucket >= size), size) if self.enabled else size

    def pays_for(self, rows: int) -> bool:
        """Whether a prompt's chunk is worth padding and capturing."""
        return self._most_rows is None or rows <= self._most_rows

    def wants(self, name: str) -> bool:
        return self.enabled and name not in self._recordings and not self._ops.is_rehearsing

    def capture(self, name: str, work: Work) -> None:
        """Runs the work once, which settles and compiles its kernels, and then records it.

        Its inputs must be all padding, so that the run touches no request's state. Either every rank
        keeps its graph, or none does.
        """
        with self._ops.for_graph():
            with self._lockstep.together(f"the first run of {name}"):
                with self._ops.compiling_together() as uncompiled:
                    work()
                if uncompiled:
                    work()
            self._recordings[name] = self._record(name, work)

    def _record(self, name: str, work: Work) -> _Recording | None:
        subject, recording = f"the graph for {name}", None
        try:
            with self._lockstep.together(subject), self._lockstep.recording():
                with self._ops.collecting_preludes() as preludes, self._platform.capture() as graph:
                    left = work()
                recording = _Recording(graph, preludes, left)
        except Exception as error:
            if recording:
                recording.graph.release()
            self._fallbacks.report(subject, describe(error))
            return None
        return recording

    def run(self, name: str, work: Work) -> Run:
        """Replays the named graph, or calls the work where there is none."""
        recording = self._recordings.get(name)
        if recording is None:
            return Run(False, work())
        for prelude in recording.preludes:
            prelude()
        self._lockstep.replay(name, recording.graph)
        self.replays += 1
        return Run(True, recording.left)

    def release(self) -> None:
        while self._recordings:
            if recording := self._recordings.popitem()[1]:
                recording.graph.release()
