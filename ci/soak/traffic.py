"""Steady clients, bursts and sleeps against one server."""

import asyncio
from collections.abc import Awaitable, Mapping
from contextlib import aclosing
from random import Random
from time import monotonic
from typing import TypeVar

from ci.soak.growth import Reading
from ci.soak.judge import Case, Judge
from ci.soak.server import LOAD_SECONDS, Server
from ci.soak.wire import Ask, Refused, Wire, require

T = TypeVar("T")

MAX_BATCH, MAX_QUEUED = 8, 32
CLIENTS = 8
"""Each takes up to three places, so only a burst can fill the queue."""
BURST = 64
CASES_A_KIND = 8
RARE = {"long text": 2, "long chat": 2, "thought": 2}
"""These kinds have fewer cases, or they would take all the time."""
HANG_UPS, SLOW_READERS = 0.2, 0.05
MOST_FAULTS = 20
_IDLE_SECONDS = 30


class Traffic:
    def __init__(self, server: Server, port: int, kinds: Mapping[str, Ask], judge: Judge, seed: int) -> None:
        self.awake: list[Reading] = []
        self.asleep: list[Reading] = []
        self._server, self._port, self._kinds, self._judge = server, port, kinds, judge
        self._draw = Random(seed)
        each = [kind for kind in kinds for _ in range(RARE.get(kind, CASES_A_KIND))]
        self._cases = [Case(kind, self._draw.getrandbits(32)) for kind in each]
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
        return Random(self._draw.getrandbits(64))

    def _goes_on(self, spare: float = 0) -> bool:
        return monotonic() + spare < self._end and len(self._judge.faults) < MOST_FAULTS

    async def _client(self, draw: Random) -> None:
        async with aclosing(Wire(self._port)) as wire:
            while self._goes_on():
                if not await self._ask(wire, draw):
                    await asyncio.sleep(0.2)

    async def _ask(self, wire: Wire, draw: Random) -> bool:
        case, hang_up, start = draw.choice(self._cases), None, monotonic()
        wire.dawdles = slow = draw.randint(1, 8) if draw.random() < SLOW_READERS else 0
        if draw.random() < HANG_UPS:  # These bring inputs that no cache has seen.
            case, hang_up = Case(case.kind, draw.getrandbits(32)), draw.random() * self._lately[case.kind]
        answered = await self._judge.hear(case, self._kinds[case.kind](wire, Random(case.seed)), hang_up)
        if answered:
            self._judge.counts["slow"] += bool(slow)
            self._lately[case.kind] = monotonic() - start
        return answered

    async def _bursts(self, pause: float, draw: Random) -> None:
        async def visit(draw: Random) -> None:
            async with aclosing(Wire(self._port)) as wire:
                await self._ask(wire, draw)

        while self._goes_on(spare=pause):
            await asyncio.sleep(pause)
            with self._judge.excusing("overload"):
                await asyncio.gather(*(visit(Random(draw.getrandbits(64))) for _ in range(BURST)))

    async def _sleep_then_watch(self, wire: Wire, seconds: float) -> None:
        """The model sleeps in the first half, at least once at each level, and stays awake in the second."""
        naps = 0
        while naps < 2 or self._goes_on(spare=seconds / 2):
            await asyncio.sleep(min(seconds / 8, 15) * self._draw.uniform(0.5, 1.5))
            await self._nap(wire, level=1 + naps % 2)
            naps += 1
        while self._goes_on():
            self.awake.append(self._server.reading())
            await asyncio.sleep(0.5)

    async def _nap(self, wire: Wire, level: int) -> None:
        with self._judge.excusing("sleep"):
            await self._in_time("a sleep", wire.json("POST", f"/sleep?level={level}"))
            await self._in_time("/ready", wire.refusal(503, "GET", "/ready"))
            await self._check_nothing_runs(wire)
            await asyncio.sleep(1)
            if level == 2:
                self.asleep.append(self._server.reading())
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

    async def _metrics(self, wire: Wire) -> dict[str, float]:
        lines = (await self._in_time("/metrics", wire.send("GET", "/metrics")))[1].decode().splitlines()
        pairs = (line.removeprefix("omnihal_").rsplit(" ", 1) for line in lines if line[0] != "#")
        return {name: float(value) for name, value in pairs}

    async def _in_time(self, what: str, call: Awaitable[T], more_seconds: float = 0) -> T:
        try:
            return await asyncio.wait_for(call, self._judge.deadline + more_seconds)
        except (asyncio.TimeoutError, Refused) as error:
            raise AssertionError(f"{what} ended with {error!r}") from None
