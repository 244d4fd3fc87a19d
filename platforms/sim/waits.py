"""The host waiting for the device: when it may, and what it learns."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from omnihal.platforms.sim import transfers
from omnihal.platforms.sim.capture import captures
from omnihal.platforms.sim.ordering import Clock, Timeline
from omnihal.platforms.sim.state import state
from omnihal.platforms.sim.violation import Rule, violation


@contextmanager
def forbid_waits() -> Iterator[None]:
    """Makes each wait for the device on this thread an error, to show that a launch never blocks."""
    before, state.thread.launching = state.thread.launching, True
    try:
        yield
    finally:
        state.thread.launching = before


def check_captures(what: str, timeline: Timeline | None = None, whole_device: bool = False) -> None:
    """Raises, and fails the capture, where a capture forbids the host to look at the device."""
    for capture in captures.values():
        own = capture.thread == threading.get_ident() and capture.mode != "relaxed"
        if own or whole_device or capture.mode == "global" or capture.timeline is timeline:
            raise capture.fail(Rule.SYNC_IN_CAPTURE, f"{what} involves the host, so it cannot be captured")


def check_wait(what: str, timeline: Timeline | None = None, whole_device: bool = False) -> None:
    check_captures(what, timeline, whole_device)
    if state.thread.launching:
        raise violation(Rule.SYNC_IN_LAUNCH, f"{what} makes the host wait for the device")
    state.attempt("wait")


def learn(clock: Clock) -> None:
    for timeline, tick in clock.items():
        timeline.done = max(timeline.done, tick)
    transfers.finish_completed()


def wait_for_stream(what: str, timeline: Timeline) -> None:
    with state.lock:
        check_wait(what, timeline)
        learn(timeline.mark())


def wait_for_device() -> None:
    with state.lock:
        check_wait("synchronize()", whole_device=True)
        learn({timeline: timeline.mark()[timeline] for timeline in state.timelines})
        if state.unreported:
            raise state.unreported.pop()
