"""The streams and events of the device module."""

import functools
import threading
import time
from typing import Any

import torch

from omnihal.platforms.sim import private, waits
from omnihal.platforms.sim.capture import captures
from omnihal.platforms.sim.ordering import Clock, Timeline
from omnihal.platforms.sim.state import DEFAULT_TIMELINE, state
from omnihal.platforms.sim.violation import Rule

_TorchStream: Any = torch.Stream  # The installation replaces that name.


def _refuse_in_capture(timeline: Timeline) -> None:
    if capture := captures.get(timeline):
        raise capture.fail(Rule.CAPTURE, "events inside a capture are not simulated")


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._clock: Clock = {}
        self._refusals = 0
        self._timed, self._time = enable_timing, 0.0

    def record(self, stream: "Stream | None" = None) -> None:
        timeline = state.thread.timeline if stream is None else stream._timeline
        with state.lock:
            _refuse_in_capture(timeline)
            self._clock, self._refusals, self._time = timeline.mark(), 0, time.perf_counter()

    def wait(self, stream: "Stream | None" = None) -> None:
        timeline = state.thread.timeline if stream is None else stream._timeline
        with state.lock:
            _refuse_in_capture(timeline)
            timeline.follow(self._clock)

    def query(self) -> bool:
        """False twice, so that a loop which asks at each end of a step starts the next one meanwhile."""
        with state.lock:
            waits.check_captures("Event.query()")
            if self._refusals < 2 and any(tick > timeline.done for timeline, tick in self._clock.items()):
                self._refusals += 1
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
        return _stream_of(timeline, cls)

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


class AcceleratorStream(Stream):
    """What `torch.Stream` and `torch.accelerator` give. Unlike a vendor's stream, it is a context."""

    def __enter__(self) -> "AcceleratorStream":
        self.__dict__.setdefault("_outer", []).append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        set_stream(self.__dict__["_outer"].pop())

    @staticmethod
    def current() -> Stream:
        return _stream_of(state.thread.timeline, AcceleratorStream)


def _stream_of(timeline: Timeline, kind: type[Stream] = Stream) -> Stream:
    stream: Any = _TorchStream.__new__(
        kind, stream_id=timeline.number, device_index=0, device_type=private.DEVICE_TYPE_NUMBER
    )
    stream._timeline, stream._probe = timeline, None
    return stream


class _Current(threading.local):
    stream: Stream | None = None


_current = _Current()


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
        state.thread.timeline, _current.stream = stream._timeline, stream


def current_stream(device: Any = None) -> Stream:
    return _current.stream or _default_stream()


def default_stream(device: Any = None) -> Stream:
    return _default_stream()


@functools.cache
def _default_stream() -> Stream:
    return _stream_of(DEFAULT_TIMELINE)
