"""Judges each request: its answer, its refusal, or its silence."""

import asyncio
import itertools
import math
from collections import Counter
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import NamedTuple

from tests.stress.soak.answers import Answer, alike, difference
from tests.stress.soak.wire import Refused

PATIENCE_SECONDS = 120
_CAUSES = {"queue_full": "overload", "falling_asleep": "sleep", "asleep": "sleep", "waking": "sleep"}


class Case(NamedTuple):
    kind: str
    seed: int


class Judge:
    def __init__(self, exact: bool, deadline: float = PATIENCE_SECONDS) -> None:
        self.exact, self.deadline = exact, deadline
        self.alone: dict[Case, Answer] = {}
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self._excused_until = dict.fromkeys(_CAUSES.values(), -math.inf)

    @contextmanager
    def excusing(self, cause: str) -> Iterator[None]:
        """A request that overlaps this may be refused for that cause."""
        self._excused_until[cause] = math.inf
        try:
            yield
        finally:
            self._excused_until[cause] = monotonic()

    async def learn(self, case: Case, request: Awaitable[Answer]) -> None:
        """Keeps the answer of a request that runs alone. Under load, any may wait for all the others."""
        start = monotonic()
        if (answer := await self._outcome(case, request, None)) is not None:
            self.alone[case] = answer
        self.deadline += monotonic() - start

    def check_distinct(self) -> None:
        """Answers that are alike would hide a crossing."""
        for (one, first), (other, second) in itertools.combinations(self.alone.items(), 2):
            if self.exact and alike(first, second):
                self.faults.append(f"{one} and {other} have answers that cannot be told apart")

    async def hear(self, case: Case, request: Awaitable[Answer], hang_up: float | None = None) -> bool:
        """Whether it was answered. `hang_up` is in seconds."""
        if (answer := await self._outcome(case, request, hang_up)) is None:
            return False
        if not answer:
            self.counts[case.kind] += 1
        elif case not in self.alone:
            self.counts["new"] += 1
        elif wrong := difference(self.alone[case], answer, self.exact):
            owners = [other for other, its in self.alone.items() if not difference(its, answer, exact=True)]
            self.faults.append(f"{case}: {f'got the answer of {owners[0]}' if owners else wrong}")
        else:
            self.counts["compared"] += 1
        return True

    async def _outcome(self, case: Case, request: Awaitable[Answer], hang_up: float | None) -> Answer | None:
        start = monotonic()
        try:
            return await asyncio.wait_for(request, self.deadline if hang_up is None else hang_up)
        except asyncio.TimeoutError:
            if hang_up is None:
                self.faults.append(f"{case}: no answer in {self.deadline:.0f} s")
            else:
                self.counts["hang-up"] += 1
        except Refused as refused:
            if (cause := _CAUSES.get(refused.code)) and start <= self._excused_until[cause]:
                self.counts[cause] += 1
            else:
                self.faults.append(f"{case}: refused with {refused}")
        except Exception as error:
            self.faults.append(f"{case}: {error!r}")
        return None
