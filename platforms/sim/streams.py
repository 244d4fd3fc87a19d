"""The streams and events of the device module."""

import functools
import time
from typing import Any

import torch

from omnihal.platforms.sim import private, waits
from omnihal.platforms.sim.ordering import Clock, Timeline
from omnihal.platforms.sim.state import DEFAULT_TIMELINE, state
from omnihal.platforms.sim.violation import Rule


def _refuse_in_capture(timeline: Timeline) -> None:
    if timeline.capture:
        raise timeline.capture.fail(Rule.CAPTURE, "events inside a capture are not simulated")


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._clock: Clock = {}
        self._asked = False
        self._timed, self._time = enable_timing, 0.0

    def record(self, stream: "Stream | None" = None) -> None:
        timeline = state.thread.timeline if stream is None else stream._timeline
        with state.lock:
            _refuse_in_capture(timeline)
            self._clock, self._asked, self._time = timeline.mark(), False, time.perf_counter()

    def wait(self, stream: "Stream | None" = None) -> None:
        timeline = state.thread.timeline if stream is None else stream._timeline
        with state.lock:
            _refuse_in_capture(timeline)
            timeline.follow(self._clock)

    def query(self) -> bool:
        """False the first time, so that the caller's path for unfinished work runs too."""
        with state.lock:
            waits.check_captures("Event.query()")
            if not self._asked and any(tick > timeline.done for timeline, tick in self._clock.items()):
                self._asked = True
                return False
            waits.learn(self._clock)
            return True

    def synchronize(self) -> None:
        with state.lock:
            waits.check_wait("Event.synchronize()")
            waits.learn(self._clock)

    def elapsed_time(self, end_event: "Event") -> float:
        """The host's milliseconds, which say nothing about a device."""
        if not (self._timed and end_event._timed and self._clock and end_event._clock):
            raise RuntimeError("both events must be made with enable_timing=True, and recorded")
        return (end_event._time - self._time) * 1000


class Stream(torch.Stream):
    """Derives from torch's class because `Tensor.record_stream` takes no other."""

    _timeline: Timeline
    _probe: Event | None

    def __new__(cls, device: Any = None, priority: int = 0) -> "Stream":
        timeline = Timeline()
        with state.lock:
            state.timelines.add(timeline)
        return _stream_of(timeline)

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        pass

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        """False, then true."""
        if self._probe is None:
            self._probe = self.record_event()
            return self._probe.query()
        self._probe = None
        with state.lock:
            waits.check_captures("Stream.query()", self._timeline)
            waits.learn(self._timeline.mark())
        return True

    def synchronize(self) -> None:
        waits.wait_for_stream("Stream.synchronize()", self._timeline)

    def __enter__(self) -> "Stream":
        raise TypeError("enter the device module's stream(...) context, not the stream itself")


def _stream_of(timeline: Timeline) -> Stream:
    stream: Any = torch.Stream.__new__(  # type: ignore[call-arg]
        Stream, stream_id=timeline.number, device_index=0, device_type=private.DEVICE_TYPE_NUMBER
    )
    stream._timeline, stream._probe = timeline, None
    return stream


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        self._before = current_stream()
        set_stream(self._stream)

    def __exit__(self, *error: object) -> None:
        set_stream(self._before)


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        state.thread.timeline, state.thread.stream = stream._timeline, stream


def current_stream(device: Any = None) -> Stream:
    return state.thread.stream or _default_stream()


def default_stream(device: Any = None) -> Stream:
    return _default_stream()


@functools.cache
def _default_stream() -> Stream:
    return _stream_of(DEFAULT_TIMELINE)
