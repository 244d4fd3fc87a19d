"""The requests that an engine has accepted and not yet ended, and what their callers are due."""

import math
from collections.abc import Iterator, Sequence
from time import monotonic

from omnihal.runtime.diffusion_request import DiffusionRequest, Progress
from omnihal.runtime.engine.stages import Stages
from omnihal.runtime.engine.urgency import Urgency
from omnihal.runtime.execution.step_inputs import Arrays
from omnihal.runtime.messages import Feed, Output, Request, Result
from omnihal.runtime.stages.stage import Batch


class OpenRequests:
    def __init__(self, stages: Stages, urgency: Urgency) -> None:
        self._stages, self._urgency = stages, urgency
        self._ids: set[int] = set()
        self._gathered: dict[int, list[Output]] = {}  # The audio of requests that are not streamed.
        self._playing: set[int] = set()  # Those whose audio is streamed.
        self.fed_at: dict[int, float] = {}
        """When each request that awaits more live text last got some."""

    def __contains__(self, id: int) -> bool:
        return id in self._ids

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._ids))

    def submit(self, id: int, request: Request | DiffusionRequest) -> None:
        self._ids.add(id)
        self._stages.add(id, request)
        if isinstance(request, Request) and request.live:
            self.fed_at[id] = monotonic()
        if isinstance(request, Request) and request.decode:
            if request.streamed:
                self._playing.add(id)
            else:
                self._gathered[id] = []

    def audio_in_hand(self, batches: Sequence[Batch], now: float) -> float:
        """The least seconds that anyone who listens to a request of these batches has left to play."""
        playing = self._playing.intersection(id for batch in batches for id in batch.ids)
        return min((self._urgency.in_hand(id, now) for id in playing), default=math.inf)

    def encode(self, id: int, inputs: Arrays) -> None:
        assert self._stages.encoder is not None
        self._ids.add(id)
        self._stages.encoder.add(id, inputs)

    def feed(self, feed: Feed) -> None:
        if self.fed_at.pop(feed.id, None) is None:  # It has ended.
            return
        if feed.max_outputs is None:
            self.fed_at[feed.id] = monotonic()
        self._stages.generator.feed(feed)

    def end(self, id: int) -> None:
        if id in self._ids:
            self._ids.remove(id)
            self.fed_at.pop(id, None)
            self._gathered.pop(id, None)
            self._playing.discard(id)
            self._urgency.forget(id)
            for stage in self._stages.all:
                stage.remove(id)

    def deliver(self, results: Sequence[Result]) -> list[Result]:
        """Gives the results that are due now, and ends each request whose last result is among them."""
        now, rate = monotonic(), self._stages.sample_rate
        due: list[Result] = []
        for result in results:
            if not isinstance(result, Output):
                due.append(result)
                if not isinstance(result, Progress) or result.done:
                    self.end(result.id)
            elif result.finish_reason:
                due.append(Output.join([*self._gathered.get(result.id, ()), result]))
                self.end(result.id)
            elif result.id in self._gathered:
                self._gathered[result.id].append(result)
            else:
                due.append(result)
                self._urgency.delivered(
                    result.id, now, None if result.signal is None else len(result.signal) / rate
                )
        return due
