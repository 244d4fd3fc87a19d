"""The engine's loop. Its host takes commands, calls `step`, and sends what that returns."""

from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic, perf_counter
from typing import NamedTuple

from omnihal.platforms.errors import Error
from omnihal.runtime.distributed.lockstep import Lockstep
from omnihal.runtime.engine.open_requests import OpenRequests
from omnihal.runtime.engine.stages import Stages
from omnihal.runtime.engine.urgency import Urgency
from omnihal.runtime.errors import as_error
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.messages import Failure, Result
from omnihal.runtime.stages.stage import Batch

PAUSE_SECONDS = 2.0
"""How long a live request may go unfed before it gives way to requests that wait."""
GRAMMAR_SECONDS = 0.002
"""How long a step with nothing to do waits for a grammar, before the host looks for commands again."""


class Launch(NamedTuple):
    batch: Batch | None
    """None if it failed. Its uploads may still be under way."""
    staging: StagingBuffers
    start: float


class Loop:
    def __init__(self, stages: Stages, lockstep: Lockstep) -> None:
        self.stages, self._lockstep, self._urgency = stages, lockstep, Urgency()
        self.requests = OpenRequests(stages, self._urgency)
        self.in_flight: deque[Launch] = deque()
        """Oldest first."""
        self.stalled = False
        """The last step found nothing to do: any open request waits for live text."""

    def step(self) -> list[Result]:
        """Schedules and launches batch N + 1, and then collects batch N, which ran meanwhile."""
        candidates = [] if self.must_collect(self.in_flight) else self.candidates()
        idle = not (candidates or self.in_flight)
        results = self.launch(candidates) if candidates else []
        if self.in_flight and (not candidates or self.must_collect(self.in_flight)):
            results += self.collect()
        return results + self.end_step(idle)

    def end_step(self, idle: bool) -> list[Result]:
        """`idle` says that the step found nothing to launch or to collect."""
        generator, results = self.stages.generator, []
        self.stalled = idle and not generator.awaiting_grammar
        if generator.awaiting_grammar:
            results = self.requests.deliver(generator.collect_grammars(GRAMMAR_SECONDS if idle else 0))
        if not (self.requests or self.in_flight):
            self.stages.check_empty()
        return results

    def settle(self) -> list[Result]:
        """Collects every batch in flight."""
        return [result for _ in range(len(self.in_flight)) for result in self.collect()]

    def must_collect(self, in_flight: Sequence[Launch]) -> bool:
        """Whether the oldest of the device's launches must be collected before another is made."""
        if not in_flight:
            return False
        newest = in_flight[-1].batch
        if len(in_flight) >= self.stages.ring.depth or newest is None or newest.hurry:
            return True
        return self._lockstep.follow("a completion", in_flight[0].staging.has_completed())

    def candidates(self) -> list[Batch]:
        if self.requests.fed_at and self.stages.is_crowded:
            unfed = [id for id, at in self.requests.fed_at.items() if monotonic() - at >= PAUSE_SECONDS]
            for id in self._lockstep.follow("the paused requests", unfed):
                self.stages.set_aside(id)
        return [batch for stage in self.stages.all for batch in stage.schedule()]

    def launch(self, candidates: Sequence[Batch]) -> list[Result]:
        """Launches the most urgent."""
        chosen = candidates.index(self._urgency.choose(candidates, monotonic()))
        batch = candidates[self._lockstep.follow("the next launch", chosen) if candidates[1:] else 0]
        staging, start = self.stages.ring.next(), perf_counter()
        error = _attempt(self.stages.paging.save, staging) or _attempt(batch.launch, staging)
        results = self.settle() if batch.awaits_earlier else []
        error = error or _attempt(batch.finish, staging)
        self._lockstep.confirm_launch(batch.ids, error)
        self.in_flight.append(Launch(None if error else batch, staging, start))
        if error:
            staging.seal()  # A device that is beyond use raises here, or when this is collected.
            results += self.requests.deliver([Failure(id, error) for id in batch.ids if id in self.requests])
        return results

    def collect(self) -> list[Result]:
        """Waits for the oldest launch."""
        batch, staging, _ = self.in_flight.popleft()
        downloads = staging.collect()
        results = batch.resolve(downloads) if batch else []
        self._lockstep.confirm_results(results)
        return self.requests.deliver(self.stages.pass_on(results))


def _attempt(work: Callable[[StagingBuffers], None], staging: StagingBuffers) -> Error | None:
    try:
        work(staging)
    except Exception as error:
        return as_error(error)
    return None
