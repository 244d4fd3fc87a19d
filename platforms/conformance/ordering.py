"""Checks for streams, events and `synchronize`. Their synchronous defaults must pass too."""

import time

import torch
from torch import Tensor

from omnihal.platforms.conformance.check import CheckList, require, working
from omnihal.platforms.interface import Platform

ORDERING_CHECKS = CheckList()

_ADDITIONS = 100
_QUERY_SECONDS = 30


def _buffers(platform: Platform) -> tuple[Tensor, Tensor]:
    """Zeros on the device, and a pinned twin. Where work is really queued, they keep the device busy."""
    info = platform.info
    count = 2**10 if info.simulated or "streams" in info.defaults else 2**24
    x = torch.zeros(count, dtype=torch.float32, device=platform.device)
    staged = platform.allocate_pinned((count,), torch.float32).fill_(-1)
    platform.synchronize()
    return x, staged


def _queue_additions(x: Tensor) -> None:
    for _ in range(_ADDITIONS):
        x.add_(1)


def _holds(staged: Tensor, value: int) -> bool:
    # The end comes first, since a copy that is still under way reaches it last.
    return float(staged[-1]) == value and bool((staged == value).all())


@ORDERING_CHECKS.add(
    "platform/current_stream", "Return the stream on which this thread's torch calls run, and copy on it."
)
def _current_stream(platform: Platform) -> None:
    with working(platform):
        x, staged = _buffers(platform)
        source = platform.allocate_pinned(staged.shape, torch.float32).fill_(5)
        stream = platform.current_stream()
        stream.copy(x, source)
        _queue_additions(x)
        stream.copy(staged, x)
        platform.synchronize()
        require(_holds(staged, 5 + _ADDITIONS), "its copies are out of order with torch's calls")


@ORDERING_CHECKS.add(
    "platform/stream", "Have Stream.wait(event) hold the stream until the event's latest record has passed."
)
def _stream(platform: Platform) -> None:
    with working(platform):
        x, staged = _buffers(platform)
        compute, copies = platform.current_stream(), platform.stream()
        computed, copied = platform.event(), platform.event()
        for step in (1, 2, 3):  # The runtime records the same events again at every step.
            _queue_additions(x)
            compute.record(computed)
            copies.wait(computed)
            copies.copy(staged, x)
            copies.record(copied)
            copied.synchronize()
            require(_holds(staged, step * _ADDITIONS), "a copy that waited for an event saw unfinished work")


@ORDERING_CHECKS.add(
    "platform/event/synchronize", "Have Event.synchronize() block until the work before the record is done."
)
def _event_synchronize(platform: Platform) -> None:
    with working(platform):
        x, staged = _buffers(platform)
        stream, event = platform.current_stream(), platform.event()
        _queue_additions(x)
        stream.copy(staged, x)
        stream.record(event)
        event.synchronize()
        require(_holds(staged, _ADDITIONS), "it returns before the copy ahead of the event has completed")
        require(event.query(), "query() is false after synchronize()")


@ORDERING_CHECKS.add(
    "platform/event/query", "Have Event.query() turn true once the work before the record is done, no sooner."
)
def _event_query(platform: Platform) -> None:
    with working(platform):
        x, staged = _buffers(platform)
        stream, event = platform.current_stream(), platform.event()
        _queue_additions(x)
        stream.copy(staged, x)
        stream.record(event)
        deadline = time.monotonic() + _QUERY_SECONDS
        while not event.query():
            require(time.monotonic() < deadline, f"it is still false after {_QUERY_SECONDS} s")
        require(_holds(staged, _ADDITIONS), "it is true before the copy ahead of the event has completed")


@ORDERING_CHECKS.add("platform/synchronize", "Have synchronize() wait for every stream of the device.")
def _synchronize(platform: Platform) -> None:
    with working(platform):
        x, staged = _buffers(platform)
        copies, computed = platform.stream(), platform.event()
        _queue_additions(x)
        platform.current_stream().record(computed)
        copies.wait(computed)
        copies.copy(staged, x)
        platform.synchronize()
        require(_holds(staged, _ADDITIONS), "it returns before another stream's copy has completed")
