"""Which device, if any, this process simulates. Asking imports none of the simulator."""

import sys


def simulated_device() -> str | None:
    simulator = sys.modules.get("omnihal.platforms.sim")
    return simulator.installed_device() if simulator else None
