"""Steady clients, bursts and sleeps against one server."""

import asyncio
from collections.abc import Awaitable, Mapping
from contextlib import aclosing
from random import Random
from time import monotonic
from typing import TypeVar

from tests.stress.soak.growth import Usage
from tests.stress.soak.judge import Case, Judge
from tests.stress.soak.server import LOAD_SECONDS, Server
from tests.stress.soak.wire import Ask, Refused, Wire, require

T = TypeVar("T")

MAX_BATCH, MAX_QUEUED = 8, 32
CLIENTS = 8
"""Each takes up to three places, so only a burst can fill the queue."""
BURST = 64
CASES_A_KIND = 8
RARE = {"long text": 2, "long chat": 2, "thought": 2}
"""These kinds have fewer cases, or they would take all the time."""
HANG_UPS, SLOW_READERS = 0.2, 0.05
NEW_INPUTS = 0.2
"""The share of requests that bring new lengths and sizes and run to their end, to fill any cache by shape."""
MOST_FAULTS = 20
_IDLE_SECONDS = 30


class Traffic:
    def __init__(self, server: Server, port: int, kinds: Mapping[str, Ask], judge: Judge, seed: int) -> None:
        self.awake: list[Usage] = []
        self.asleep: list[Usage] = []
        self._server, self._port, self._kinds, self._judge = server, port, kinds, judge
        self._rng = Random(seed)
        each = [kind for kind in kinds for _ in range(RARE.get(kind, CASES_A_KIND))]
        self._cases = [Case(kind, self._rng.getrandbits(32)) for kind in each]
        self._lately = dict.fromkeys(kinds, 1.0)  # How long each kind's last answer took.
        self._end = 0.0

    async def run(self, seconds: float) -> None:
        async with aclosing(Wire(self._port)) as wire:
            for case in self._cases:
                await self._judge.learn(case, self._kinds[case.kind](wire, Random(case.seed)))
            self._judge.check_distinct()
            if self._judge.faults:
                return
            self._end = monotonic() + seconds
            await asyncio.gather(
                self._sleep_then_watch(wire, seconds),
                self._bursts(min(seconds / 6, 20), self._fork()),
                *(self._client(self._fork()) for _ in range(CLIENTS)),
            )
            await self._check_idle(wire)
            await self._nap(wire, level=2)

    def _fork(self) -> Random:
        return Random(self._rng.getrandbits(64))

    def _goes_on(self, spare: float = 0) -> bool:
        return monotonic() + spare < self._end and len(self._judge.faults) < MOST_FAULTS

    async def _client(self, rng: Random) -> None:
        async with aclosing(Wire(self._port)) as wire:
            while self._goes_on():
                if not await self._ask(wire, rng):
                    await asyncio.sleep(0.2)

    async def _ask(self, wire: Wire, rng: Random) -> bool:
        case, hang_up, start = rng.choice(self._cases), None, monotonic()
        wire.dawdles = slow = rng.randint(1, 8) if rng.random() < SLOW_READERS else 0
        if rng.random() < HANG_UPS:  # These bring inputs that no cache has seen.
            case, hang_up = Case(case.kind, rng.getrandbits(32)), rng.random() * self._lately[case.kind]
        elif case.kind == "new size" or rng.random() < NEW_INPUTS:
            case = Case(case.kind, rng.getrandbits(32))
        answered = await self._judge.hear(case, self._kinds[case.kind](wire, Random(case.seed)), hang_up)
        if answered:
            self._judge.counts["slow"] += bool(slow)
            self._lately[case.kind] = monotonic() - start
        return answered

    async def _bursts(self, pause: float, rng: Random) -> None:
        async def visit(rng: Random) -> None:
            async with aclosing(Wire(self._port)) as wire:
                await self._ask(wire, rng)

        while self._goes_on(spare=pause):
            await asyncio.sleep(pause)
            with self._judge.excusing("overload"):
                await asyncio.gather(*(visit(Random(rng.getrandbits(64))) for _ in range(BURST)))

    async def _sleep_then_watch(self, wire: Wire, seconds: float) -> None:
        """The model sleeps in the first half, at least once at each level, and stays awake in the second."""
        naps = 0
        while naps < 2 or self._goes_on(spare=seconds / 2):
            await asyncio.sleep(min(seconds / 8, 15) * self._rng.uniform(0.5, 1.5))
            await self._nap(wire, level=1 + naps % 2)
            naps += 1
        while self._goes_on():
            self.awake.append(self._server.usage())
            await asyncio.sleep(0.5)

    async def _nap(self, wire: Wire, level: int) -> None:
        with self._judge.excusing("sleep"):
            await self._in_time("a sleep", wire.json("POST", f"/sleep?level={level}"))
            await self._in_time("/ready", wire.refusal(503, "GET", "/ready"))
            await self._check_nothing_runs(wire)
            await asyncio.sleep(1)
            if level == 2:
                self.asleep.append(self._server.usage())
            await self._in_time("a wake", wire.json("POST", "/wake_up"), LOAD_SECONDS)
        self._judge.counts[f"level {level}"] += 1

    async def _check_nothing_runs(self, wire: Wire) -> None:
        now = await self._metrics(wire)
        require(now["asleep"] and not now["requests_admitted"], f"asleep, the server has {now}")

    async def _check_idle(self, wire: Wire) -> None:
        deadline = monotonic() + _IDLE_SECONDS
        while True:
            now = await self._metrics(wire)
            busy = any(now[f"requests_{name}"] for name in ("admitted", "running", "waiting"))
            if not busy and now["free_pages"] == now["total_pages"]:
                break
            require(monotonic() < deadline, f"{_IDLE_SECONDS} s after the traffic, the server has {now}")
            await asyncio.sleep(0.2)
        for name in ('requests_total{outcome="failed"}', "worker_restarts_total", "fallbacks"):
            require(not now[name], f"{name} is {now[name]:g}")
        self._judge.counts["preemption"] = round(now["preemptions_total"])
        self._judge.counts["restored"] = round(now["restored_tokens_total"])
        self._judge.counts["accepted"] = round(now["accepted_tokens_total"])
        self._judge.counts["rejected"] = round(now["drafted_tokens_total"] - now["accepted_tokens_total"])

    async def _metrics(self, wire: Wire) -> dict[str, float]:
        lines = (await self._in_time("/metrics", wire.send("GET", "/metrics")))[1].decode().splitlines()
        pairs = (line.removeprefix("omnihal_").rsplit(" ", 1) for line in lines if line[0] != "#")
        return {name: float(value) for name, value in pairs}

    async def _in_time(self, what: str, call: Awaitable[T], more_seconds: float = 0) -> T:
        try:
            return await asyncio.wait_for(call, self._judge.deadline + more_seconds)
        except (asyncio.TimeoutError, Refused) as error:
            raise AssertionError(f"{what} ended with {error!r}") from None
