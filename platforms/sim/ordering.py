"""Vector clocks for streams, and the log that finds two accesses with no wait between them."""

import itertools

from omnihal.platforms.sim.violation import Rule, violation

Clock = dict["Timeline", int]
Access = tuple[int, int, bool]
"""The first byte, the byte after the last, and whether it writes."""

MOST_ACCESSES = 1024
"""For one allocation and one stream. Past it the older half is forgotten, which can only hide a race."""

_numbers = itertools.count()


class Timeline:
    """One stream's work. A tick covers everything queued between two marks."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.tick = 1
        self.done = 0
        """The last tick that the host knows to be complete."""
        self.seen: Clock = {}

    def mark(self) -> Clock:
        """What has happened once the work queued so far is complete."""
        self.seen = {other: tick for other, tick in self.seen.items() if tick > other.done}
        self.tick += 1
        return {**self.seen, self: self.tick - 1}

    def follow(self, clock: Clock) -> None:
        for other, tick in clock.items():
            if other is not self and tick > self.seen.get(other, other.done):
                self.seen[other] = tick

    def is_after(self, other: "Timeline", tick: int) -> bool:
        return other is self or tick <= other.done or tick <= self.seen.get(other, 0)


class AccessLog(dict[Timeline, dict[Access, int]]):
    """For each stream, the tick of its latest access to each byte range of one allocation."""

    __slots__ = ()

    def add(self, timeline: Timeline, access: Access) -> None:
        own = self.get(timeline)
        if own is None:
            own = self[timeline] = {}
        if len(self) > 1:
            self._check(timeline, access)
        own[access] = timeline.tick
        if len(own) > MOST_ACCESSES:
            self[timeline] = dict(sorted(own.items(), key=lambda entry: entry[1])[MOST_ACCESSES // 2 :])

    def _check(self, timeline: Timeline, access: Access) -> None:
        start, end, writes = access
        for other in [other for other in self if other is not timeline]:
            open_accesses = {earlier: tick for earlier, tick in self[other].items() if tick > other.done}
            if not open_accesses:
                del self[other]
                continue
            self[other], seen = open_accesses, timeline.seen.get(other, 0)
            for (first, last, wrote), tick in open_accesses.items():
                if tick > seen and (writes or wrote) and max(first, start) < min(last, end):
                    raise violation(
                        Rule.STREAM_ORDER,
                        f"stream {timeline.number} {'writes' if writes else 'reads'} memory that stream "
                        f"{other.number} may still be {'writing' if wrote else 'reading'}; "
                        "record an event there and wait for it here",
                    )
