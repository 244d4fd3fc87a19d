"""Copies between pinned and device memory, which finish only when the host learns that they have."""

from dataclasses import dataclass

import torch
from torch import Tensor

from omnihal.platforms.sim import private
from omnihal.platforms.sim.memory import poison, span
from omnihal.platforms.sim.ordering import AccessLog, Timeline
from omnihal.platforms.sim.state import state
from omnihal.platforms.sim.violation import Rule, caller, violation

MOST_IN_FLIGHT = 1024
"""A driver's queue is finite too. Past this many, the oldest copy finishes."""


def pin(host: Tensor) -> Tensor:
    state.attempt("pinned allocation")
    host.untyped_storage().pinned_log = AccessLog()  # type: ignore[attr-defined]
    return host


def pinned_log(host: Tensor) -> AccessLog | None:
    """None for pageable memory."""
    return getattr(host.untyped_storage(), "pinned_log", None)


@dataclass(eq=False)
class _Transfer:
    timeline: Timeline
    tick: int
    pinned: Tensor
    start: int
    end: int
    """Addresses, so that transfers of different buffers compare too."""
    downloads: bool
    data: Tensor
    """What a download will deliver, or what an upload's source must still hold."""
    where: str

    def overlaps(self, other: "_Transfer") -> bool:
        return self.start < other.end and other.start < self.end


_in_flight: list[_Transfer] = []


def _begin(pinned: Tensor, downloads: bool, data: Tensor) -> tuple[_Transfer, list[_Transfer]]:
    """The new transfer, and those in flight over the same bytes."""
    timeline, access, log = state.thread.timeline, span(pinned, downloads), pinned_log(pinned)
    assert log is not None
    log.add(timeline, access)
    if len(_in_flight) >= MOST_IN_FLIGHT:
        _finish([_in_flight.pop(0)])
    start = pinned.data_ptr()
    end = start + access[1] - access[0]
    transfer = _Transfer(timeline, timeline.tick, pinned, start, end, downloads, data, caller())
    return transfer, [other for other in _in_flight if other.overlaps(transfer)]


def upload(target: Tensor, pinned: Tensor) -> None:
    """`target` is the host alias of device memory."""
    transfer, earlier = _begin(pinned, False, pinned.clone())
    arriving = [other for other in earlier if other.downloads]
    for other in arriving:  # The device sees an earlier download's data, though the host does not yet.
        other.pinned.copy_(other.data)
    target.copy_(pinned)
    for other in arriving:
        poison(other.pinned)
    if not arriving:
        _in_flight.append(transfer)


def download(pinned: Tensor, source: Tensor) -> None:
    """`source` is the host alias of device memory."""
    transfer, earlier = _begin(pinned, True, source.expand(pinned.shape).clone())
    leaving = [other for other in earlier if not other.downloads]
    for other in leaving:
        _in_flight.remove(other)
    _finish(leaving)
    poison(pinned)
    _in_flight.append(transfer)


def finish_completed() -> None:
    completed = [transfer for transfer in _in_flight if transfer.tick <= transfer.timeline.done]
    if completed:
        _in_flight[:] = [transfer for transfer in _in_flight if transfer.tick > transfer.timeline.done]
        with private.below_autograd():
            _finish(completed)


def _finish(transfers: list[_Transfer]) -> None:
    changed = [t for t in transfers if not t.downloads and not torch.equal(_bytes(t.pinned), _bytes(t.data))]
    for transfer in transfers:
        if transfer.downloads:
            transfer.pinned.copy_(transfer.data)
            for later in _in_flight:
                if later.downloads and later.overlaps(transfer):
                    poison(later.pinned)
    if changed:
        raise violation(
            Rule.LATE_UPLOAD,
            "the host changed this copy's pinned source before it knew that the copy had finished; "
            f"wait for an event first (found at {caller()})",
            changed[0].where,
        )


def _bytes(host: Tensor) -> Tensor:
    """Bytes compare equal where NaNs do not."""
    return host.contiguous().as_strided((host.numel(),), (1,)).view(torch.uint8)
