"""The one simulated device of this process."""

import threading
import weakref
from collections import deque
from collections.abc import Callable

import torch

from omnihal.platforms.sim.ordering import Timeline
from omnihal.platforms.sim.rules import Rules
from omnihal.platforms.sim.violation import Violation

HOST = torch.device("cpu")
DEFAULT_TIMELINE = Timeline()


class _PerThread(threading.local):
    timeline = DEFAULT_TIMELINE
    launching = False


class _State:
    device: torch.device
    rules: Rules

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.thread = _PerThread()
        self.timelines = weakref.WeakSet([DEFAULT_TIMELINE])
        self.used_bytes = self.peak_bytes = 0
        self.generator = torch.Generator(HOST)
        self.unreported: deque[Violation] = deque(maxlen=1)
        """A finaliser cannot raise, so what it finds waits here for the next device-wide sync."""
        self.attempt: Callable[[str], None] = lambda what: None
        """Hears of each thing that a real device could fail to do, and may raise to fail it."""


state = _State()
