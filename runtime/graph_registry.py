"""The owner of all graphs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from omnihal.platforms import Graph, Platform
from omnihal.platforms.errors import describe
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.table import OpTable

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


def powers_of_two(smallest: int, largest: int) -> list[int]:
    """Bucket sizes that double from `smallest`, and end with `largest`."""
    return [smallest << n for n in range(largest.bit_length()) if smallest << n < largest] + [largest]


class GraphRegistry:
    def __init__(self, platform: Platform, ops: OpTable, fallbacks: Fallbacks, enabled: bool) -> None:
        self._platform, self._ops, self._fallbacks = platform, ops, fallbacks
        self.enabled = enabled and platform.info.graphs
        self._recordings: dict[str, _Recording | None] = {}  # None where the capture failed.
        self.replays = self.eager_decode_steps = 0

    def bucket(self, size: int, buckets: list[int]) -> int:
        """The size to pad to. Eager work needs no padding."""
        return next((bucket for bucket in buckets if bucket >= size), size) if self.enabled else size

    def wants(self, name: str) -> bool:
        return self.enabled and name not in self._recordings

    def capture(self, name: str, work: Work) -> None:
        """Runs the work once, which settles and compiles its kernels, and then records it.

        Its inputs must be all padding, so that the run touches no request's state.
        """
        work()
        try:
            with self._ops.collecting_preludes() as preludes, self._platform.capture() as graph:
                left = work()
        except Exception as error:
            self._fallbacks.report(f"the graph for {name}", describe(error))
            self._recordings[name] = None
        else:
            self._recordings[name] = _Recording(graph, preludes, left)

    def run(self, name: str, work: Work) -> Run:
        """Replays the named graph, or calls the work where there is none."""
        recording = self._recordings.get(name)
        if recording is None:
            return Run(False, work())
        for prelude in recording.preludes:
            prelude()
        recording.graph.replay()
        self.replays += 1
        return Run(True, recording.left)

    def release(self) -> None:
        while self._recordings:
            if recording := self._recordings.popitem()[1]:
                recording.graph.release()
