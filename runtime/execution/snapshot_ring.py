"""Moves a step's inputs up and its outputs down without making the host wait."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from omnihal.platforms import Platform, Stream

LARGEST_KEPT = 1 << 20
"""Elements. A larger piece, such as a picture, has memory of its own, which lasts for one launch."""


@dataclass(frozen=True)
class StepOutput:
    tensor: Tensor
    axis: Literal["request", "token", "sample"]
    """What its first dimension counts, padding included."""


class Place(NamedTuple):
    """Where one request lies along each axis, without padding."""

    request: int
    tokens: range = range(0)
    samples: range = range(0)


def _part(array: NDArray[Any], rows: range) -> NDArray[Any]:
    return array[rows.start : rows.stop].copy()


class _Arena:
    """Hands out pieces of one buffer for each dtype. None is reused or freed before `reset`."""

    def __init__(self, allocate: Callable[[int, torch.dtype], Tensor]) -> None:
        self._allocate = allocate
        self._buffers: dict[torch.dtype, Tensor] = {}
        self._used: dict[torch.dtype, int] = {}
        self._outgrown: list[Tensor] = []

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        if count > LARGEST_KEPT:
            self._outgrown.append(self._allocate(count, dtype))
            return self._outgrown[-1]
        buffer, start = self._buffers.get(dtype), self._used.get(dtype, 0)
        if buffer is None or start + count > len(buffer):
            self._outgrown += [] if buffer is None else [buffer]
            buffer = self._buffers[dtype] = self._allocate(max(2 * (start + count), 1 << 15), dtype)
            start = 0
        self._used[dtype] = start + count
        return buffer[start : start + count]

    def reset(self) -> None:
        self._used.clear()
        self._outgrown.clear()


class StagingBuffers:
    """The staging memory and events of one launch, from its first upload until its outputs are read."""

    def __init__(self, platform: Platform, compute: Stream, copies: Stream) -> None:
        self._compute, self._copies, self._device = compute, copies, platform.device
        self._pinned = _Arena(lambda count, dtype: platform.allocate_pinned((count,), dtype))
        self._snapshots = _Arena(lambda count, dtype: torch.empty(count, dtype=dtype, device=platform.device))
        self._computed, self._completed = platform.event(), platform.event()
        self._downloads: list[tuple[Tensor, str]] = []
        self._places: Sequence[Place] = ()

    def upload(self, target: Tensor, values: NDArray[Any]) -> None:
        """Fills a contiguous, one-dimensional device tensor, in order with the device's work."""
        staged = self._pinned.take(len(values), target.dtype)
        staged.numpy()[:] = values
        self._compute.copy(target, staged)

    def send(self, values: NDArray[Any]) -> Tensor:
        """As `upload`, into a new tensor."""
        dtype = getattr(torch, values.dtype.name)
        tensor = torch.empty(values.shape, dtype=dtype, device=self._device)
        self.upload(tensor.view(-1), values.reshape(-1))
        return tensor

    def seal(self, outputs: Sequence[StepOutput] = (), places: Sequence[Place] = ()) -> None:
        """Ends the launch.

        The next replay overwrites the outputs, so they are snapshotted first. The slow copy to the host
        then runs beside that replay.
        """
        snapshots = [self._piece(self._snapshots, output.tensor).copy_(output.tensor) for output in outputs]
        self._compute.record(self._computed)
        self._copies.wait(self._computed)
        self._downloads, self._places = [], places
        for snapshot, output in zip(snapshots, outputs, strict=True):
            self._downloads.append((self._piece(self._pinned, snapshot), output.axis))
            self._copies.copy(self._downloads[-1][0], snapshot)
        self._copies.record(self._completed)

    @staticmethod
    def _piece(arena: _Arena, like: Tensor) -> Tensor:
        return arena.take(like.numel(), like.dtype).view(like.shape)

    def has_completed(self) -> bool:
        return self._completed.query()

    def collect(self) -> list[list[NDArray[Any]]]:
        """Waits, and gives each request its own copy of each output. The buffers are then free."""
        self._completed.synchronize()
        arrays = [(tensor.numpy(), axis) for tensor, axis in self._downloads]
        results = [
            [
                a[row].copy() if axis == "request" else _part(a, tokens if axis == "token" else samples)
                for a, axis in arrays
            ]
            for row, tokens, samples in self._places
        ]
        self._downloads = []
        self._pinned.reset()
        self._snapshots.reset()
        return results


class SnapshotRing:
    """Staging buffers for each launch that can be in flight. Launches complete in order."""

    def __init__(self, platform: Platform, depth: int) -> None:
        compute, copies = platform.current_stream(), platform.stream()
        self.depth = depth
        self._buffers = [StagingBuffers(platform, compute, copies) for _ in range(depth)]

    def next(self) -> StagingBuffers:
        self._buffers.append(self._buffers.pop(0))
        return self._buffers[-1]
