"""The owner of all graphs."""

from collections.abc import Callable
from dataclasses import dataclass

from omnihal.platforms import Graph, Platform
from omnihal.platforms.errors import describe
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.table import OpTable

Work = Callable[[], None]
"""Device work that reads and writes only tensors which outlive it, so graphs replay in any order."""


@dataclass(frozen=True)
class _Recording:
    graph: Graph
    preludes: list[Callable[[], None]]


def powers_of_two(smallest: int, largest: int) -> list[int]:
    """Bucket sizes that double from `smallest`, and end with `largest`."""
    return [smallest << n for n in range(largest.bit_length()) if smallest << n < largest] + [largest]


class GraphRegistry:
    def __init__(self, platform: Platform, ops: OpTable, fallbacks: Fallbacks, enabled: bool) -> None:
        self._platform, self._ops, self._fallbacks = platform, ops, fallbacks
        self.enabled = enabled and platform.info.graphs
        self._recordings: dict[str, _Recording | None] = {}  # None where the capture failed.
        self.replays = 0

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
                work()
        except Exception as error:
            self._fallbacks.report(f"the graph for {name}", describe(error))
            self._recordings[name] = None
        else:
            self._recordings[name] = _Recording(graph, preludes)

    def run(self, name: str, work: Work) -> bool:
        """Replays the named graph, or calls the work where there is none. True for a replay."""
        recording = self._recordings.get(name)
        if recording is None:
            work()
            return False
        for prelude in recording.preludes:
            prelude()
        recording.graph.replay()
        self.replays += 1
        return True

    def release(self) -> None:
        while self._recordings:
            if recording := self._recordings.popitem()[1]:
                recording.graph.release()
