"""Tells a worker process that has frozen or hung from one that is only slow."""

import threading
from contextlib import suppress
from dataclasses import dataclass

import psutil

from omnihal.runtime.distributed.rank_status import RankStatus
from omnihal.runtime.errors import EngineError

PULSE_SECONDS = 1.0
FROZEN_SECONDS = 15
"""How long a process may send no pulse and also use no processor time."""
FROZEN_LOADING_SECONDS = 120
"""The same during a load, when a driver or a slow disk can block the whole interpreter."""
HUNG_SECONDS = 600
"""How long one step, or one piece of a warm-up, may take."""
_COMPUTING = 0.1
"""The share of a core above which a process is doing more than sending its pulses."""


@dataclass(frozen=True)
class Pulse:
    """A thread of each worker process sends one every `PULSE_SECONDS`, whatever its engine is doing."""

    progress: int | None
    """A count that grows between the engine's steps. None while it is idle, or is one of several ranks."""
    status: RankStatus | None = None
    """A rank's, whose pulses come as often as the watchdog looks."""


class Liveness:
    """The parent's watch over one process.

    A long compile can hold the interpreter's lock and so stop the pulses, but it uses processor time.
    """

    def __init__(self, pid: int) -> None:
        self.pulse = Pulse(None)
        """The latest."""
        self.loading = True
        self.computes_on_host = True
        """Then a step that uses the processor is slow and not hung. Waiting for a device can use it too."""
        self._pid = pid

    def await_failure(self, ended: threading.Event) -> EngineError | None:
        """None once the process or the watch has ended.

        It counts its own polls, so time for which the parent or the machine is suspended is left out.
        """
        pulse, used, frozen, hung = self.pulse, 0.0, 0.0, 0.0
        with suppress(psutil.Error):
            process = psutil.Process(self._pid)
            while not ended.wait(PULSE_SECONDS):
                last_pulse, last_used = pulse, used
                pulse, used = self.pulse, sum(process.cpu_times()[:2])
                frozen = frozen + PULSE_SECONDS if pulse is last_pulse and used == last_used else 0
                if frozen >= (FROZEN_LOADING_SECONDS if self.loading else FROZEN_SECONDS):
                    return EngineError(f"the worker process was frozen for {frozen:.0f} s, so it was ended")
                computing = self.computes_on_host and used - last_used > _COMPUTING * PULSE_SECONDS
                stands = pulse.progress is not None and pulse.progress == last_pulse.progress
                hung = hung + PULSE_SECONDS if stands and not (computing or self.loading) else 0
                if hung >= HUNG_SECONDS:
                    return EngineError(f"the worker process hung in a step for {hung:.0f} s, so it was ended")
        return None
