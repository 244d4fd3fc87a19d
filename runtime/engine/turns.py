"""The loops of several models take turns on one device: audio about to run dry first, and then equal time.

They share a thread and a stream, since a driver would slice its time among processes whatever they need.
"""

from collections.abc import Mapping, Sequence
from math import inf
from time import monotonic, perf_counter

from omnihal.runtime.engine.loop import Launch, Loop
from omnihal.runtime.messages import Result
from omnihal.runtime.stages.stage import Batch, Need

LEAD = 0.2
"""Seconds of audio that a listener needs in hand, beside what other models' launches may take."""
UNTIMED_LENGTHY = 1.0
"""The seconds that a lengthy batch is taken to need, until one of that model's has run."""
URGENT_CHARGE = 1 / 8
"""How much of an urgent launch's time counts. So audio that is always behind leaves others a ninth."""
AMPLE = 0.5
"""Seconds beyond the lead. Audio that is so far ahead gives way, to the words that later audio waits for."""
AHEAD_CHARGE = 4
"""How many times its time then counts. So it still gets a fifth."""
HEAD_START = 0.25
"""How much more charged time than the others a model may have had, and still go first with urgent audio."""
CREDIT = 0.05
"""The most seconds that a model saves up while idle. A short request then runs in one go."""


class Shares:
    """Chooses whose turn it is. Models are known by their numbers."""

    def __init__(self, models: int) -> None:
        self._charged = [0.0] * models
        self._rates = [1.0] * models
        self._took: dict[tuple[int, Need], float] = {}

    def choose(self, needs: Mapping[int, Sequence[Need]], in_hand: Mapping[int, float]) -> int:
        """Given each one's candidates, and what `OpenRequests.audio_in_hand` says of them."""
        charged = self._charged
        floor = min(charged[model] for model in needs) - CREDIT
        charged[:] = [max(each, floor) for each in charged]
        for model in needs:
            others = (self._takes(other, need) for other in needs if other != model for need in needs[other])
            spare = in_hand[model] - LEAD - 2 * max(others, default=0)  # Two may be in flight.
            self._rates[model] = URGENT_CHARGE if spare < 0 else AHEAD_CHARGE if AMPLE < spare < inf else 1
        return min(needs, key=lambda model: charged[model] - HEAD_START * (self._rates[model] < 1))

    def charge(self, model: int, need: Need, seconds: float) -> None:
        self._took[model, need] = seconds
        # A debt outlasts the lead that it was run up in, so a long launch is charged little over its time.
        self._charged[model] += min(seconds * self._rates[model], seconds + CREDIT)

    def _takes(self, model: int, need: Need) -> float:
        return self._took.get((model, need), UNTIMED_LENGTHY if need is Need.LENGTHY else 0)


class Turns:
    def __init__(self, models: int) -> None:
        self._shares = Shares(models)
        self._collected_at = 0.0

    def step(self, loops: Mapping[int, Loop]) -> list[Result]:
        """As `Loop.step`, for those that are awake. No more launches are in flight than for one of them."""
        active = {model: loop for model, loop in loops.items() if loop.requests or loop.in_flight}
        offers: dict[int, list[Batch]] = {}
        if not _must_collect(active):
            for model, loop in active.items():
                loop.stages.generator.scheduler.shares_device = len(active) > 1
                if candidates := loop.candidates():
                    offers[model] = candidates
        idle = not (offers or _in_flight(active))
        results = self._launch(offers, active) if offers else []
        if _in_flight(active) and (not offers or _must_collect(active)):
            results += self._collect(active)
        return results + [result for loop in active.values() for result in loop.end_step(idle)]

    def _launch(self, offers: Mapping[int, list[Batch]], loops: Mapping[int, Loop]) -> list[Result]:
        now = monotonic()
        model = self._shares.choose(
            {model: [batch.need for batch in batches] for model, batches in offers.items()},
            {model: loops[model].requests.audio_in_hand(batches, now) for model, batches in offers.items()},
        )
        return loops[model].launch(offers[model])

    def _collect(self, loops: Mapping[int, Loop]) -> list[Result]:
        launch, model = _in_flight(loops)[0]
        results = loops[model].collect()
        start, self._collected_at = max(launch.start, self._collected_at), perf_counter()
        if launch.batch:
            self._shares.charge(model, launch.batch.need, self._collected_at - start)
        return results


def _in_flight(loops: Mapping[int, Loop]) -> list[tuple[Launch, int]]:
    """Oldest first, each with its model."""
    launches = [(launch, model) for model, loop in loops.items() for launch in loop.in_flight]
    return sorted(launches, key=lambda each: each[0].start)


def _must_collect(loops: Mapping[int, Loop]) -> bool:
    launches = _in_flight(loops)
    return bool(launches) and loops[launches[0][1]].must_collect([launch for launch, _ in launches])
