"""The error that a broken rule raises."""

import sys
from enum import Enum
from types import FrameType

import torch

from omnihal.platforms.errors import Error

# The modules between a caller and the rule that it breaks.
_BETWEEN = ("torch.", "omnihal.platforms.sim.", "omnihal.platforms.accelerator.", "contextlib.")


class Rule(str, Enum):
    CAPTURE = "capture protocol"
    SYNC_IN_CAPTURE = "no sync in capture"
    SYNC_IN_LAUNCH = "no sync in launch"
    FREED_BUFFER = "graphs need their buffers"
    STREAM_ORDER = "streams need waits"
    LATE_UPLOAD = "uploads are late"
    MIXING = "no mixing"
    BUDGET = "memory budget"
    HOST_TRIP = "no hidden host trips"
    DTYPE = "unsupported dtype"
    REFUSED = "refused op"
    RNG_TENSOR = "RNG inference tensor"
    GENERATOR = "default generator only"


class Violation(Error, RuntimeError):
    """The code did what would fail, or silently go wrong, on an accelerator."""

    rule: Rule


class OutOfMemory(Violation, torch.OutOfMemoryError):
    pass


def caller() -> str:
    """`file:line` of the code that called into torch."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and f"{frame.f_globals.get('__name__')}.".startswith(_BETWEEN):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def violation(rule: Rule, detail: str, where: str | None = None) -> Violation:
    kind = OutOfMemory if rule is Rule.BUDGET else Violation
    error = kind(f"simulator rule '{rule.value}' broken at {where or caller()}: {detail}")
    error.rule = rule
    return error
