"""A burst of requests, and the collector, leave room for the streams in progress."""

import asyncio
import gc
import weakref

from omnihal.server.heap import collect_in_lulls
from omnihal.server.turnstile import Turnstile


def test_a_burst_goes_through_in_order_and_a_stream_runs_in_between():
    events = []

    async def request(turnstile, number):
        await turnstile.enter()
        events.append(number)

    async def main():
        turnstile = Turnstile(2)
        burst = asyncio.gather(*(request(turnstile, number) for number in range(9)))
        while not burst.done():
            events.append(" ")
            await asyncio.sleep(0)

    asyncio.run(main())
    rounds = "".join(map(str, events)).split()
    assert "".join(rounds) == "012345678" and max(map(len, rounds)) == 2


def test_old_garbage_waits_for_a_lull_and_no_longer(monkeypatch):
    class Cycle:
        def __init__(self):
            self.itself = self

    sleep, thresholds, busy = asyncio.sleep, gc.get_threshold(), [True]
    monkeypatch.setattr(asyncio, "sleep", lambda _: sleep(0))

    async def main():
        collecting = asyncio.create_task(collect_in_lulls(lambda: busy[0]))
        await sleep(0)
        cycle = Cycle()
        gc.collect(1)
        gone = weakref.ref(cycle)
        del cycle
        for busy[0] in (True, False):
            for _ in range(3):
                await sleep(0)
            assert (gone() is None) != busy[0]
        collecting.cancel()

    try:
        asyncio.run(main())
    finally:
        gc.unfreeze()
    assert gc.get_threshold() == thresholds
