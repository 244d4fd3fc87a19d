"""The points at which a device could fail a run, and the hooks that list them and that fail one."""

import json
import sys
import traceback
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from omnihal.platforms.sim.capture import captures
from omnihal.platforms.sim.state import state

CAUSE = "an injected fault"
LOST = "wait (device lost)"
"""A device reports a fault in its queued work at a wait, and from then on refuses everything."""
INSIDE_CAPTURE = "inside a capture"
KINDS = (
    "allocation",
    "pinned allocation",
    "upload",
    "download",
    "device copy",
    "capture begin",
    INSIDE_CAPTURE,
    "capture end",
    "replay",
    "collective",
    LOST,
)


@dataclass(frozen=True)
class Point:
    number: int
    """How many came before it in its process."""
    kind: str
    stack: int
    """A hash of the runtime's part of its call stack."""


def _point(number: int, what: str) -> Point:
    kind = LOST if what == "wait" else what
    if state.thread.timeline in captures and what != "collective":
        kind = INSIDE_CAPTURE
    lines = [
        (frame.f_code.co_name, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if frame.f_globals["__name__"].startswith("omnihal.runtime.")
    ]
    return Point(number, kind, zlib.crc32(repr(lines).encode()))


def first_and_last(points: Sequence[Point]) -> list[Point]:
    """Of each kind at each distinct stack. Collectives are few, so all are kept."""
    first = {(point.kind, point.stack): point for point in reversed(points)}
    last = {(point.kind, point.stack): point for point in points}
    ends = {*first.values(), *last.values()}
    return [point for point in points if point in ends or point.kind == "collective"]


class Census:
    """Lists the points. It goes through a file, since the device may be another process's."""

    def __init__(self, folder: Path) -> None:
        self._file, self._count = folder / "points", 0
        self._file.write_text("")

    def __call__(self, what: str) -> None:
        with self._file.open("a") as file:
            print(json.dumps(vars(_point(self._count, what))), file=file)
        self._count += 1

    def so_far(self) -> list[Point]:
        return [Point(**json.loads(line)) for line in self._file.read_text().splitlines()]


class Injector:
    """Fails one point."""

    def __init__(self, folder: Path, point: Point) -> None:
        self._point, self._sign, self._count = point, folder / "fired", 0

    @property
    def fired(self) -> bool:
        return self._sign.exists()

    def __call__(self, what: str) -> None:
        number, self._count = self._count, self._count + 1
        if number == self._point.number and _point(number, what) == self._point and not self.fired:
            self._sign.touch()
            raise torch.OutOfMemoryError(CAUSE) if what == "allocation" else RuntimeError(CAUSE)
        if self._point.kind == LOST and self.fired:
            raise RuntimeError(CAUSE)
