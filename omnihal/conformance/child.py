"""The program of a child process: opens the platform, lists the rows, and runs those that it is sent."""

import ctypes
import faulthandler
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from omnihal.conformance.models import model_rows
from omnihal.conformance.outcome import cause, run_row
from omnihal.conformance.results import Device, Entry, Opened, Outcome, Refused, Status, Target
from omnihal.conformance.warm_ups import warm_ups
from omnihal.platforms import Platform, open_platform, simulation
from omnihal.platforms.conformance import Row, platform_rows
from omnihal.platforms.conformance.row import touch_device
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.runtime.child_link import connect_to_parent

_PR_SET_PDEATHSIG = 1


def _serve(connection: Connection) -> None:
    target: Target = connection.recv()
    try:
        platform = open_platform(target.device, target.simulate)
        rows, extras = [*platform_rows(platform), *model_rows(platform, target)], list(warm_ups(platform))
        touch_device(platform)
        opened = Opened(_device(platform), _entries(rows), _entries(extras), _free_bytes(platform))
    except DeviceUnavailable as error:
        connection.send(Refused(str(error)))
        return
    except Exception as error:
        connection.send(Outcome(Status.FAILED, cause(error), fatal=True))
        return
    connection.send(opened)
    by_name = {row.name: row for row in rows + extras}
    while True:
        connection.send(run_row(by_name[connection.recv()], platform))


def _device(platform: Platform) -> Device:
    """A plugin's word is not enough to call a device real."""
    info = platform.info
    simulated = info.simulated or simulation.simulated_device() is not None
    return Device(info.name, info.hardware, simulated, {name: str(v) for name, v in info.versions})


def _entries(rows: list[Row]) -> tuple[Entry, ...]:
    return tuple(Entry(row.name, row.remedy, row.exclusive, row.last) for row in rows)


def _free_bytes(platform: Platform) -> int:
    try:
        return int(platform.memory().free)
    except Exception:  # Its own row reports that.
        return 0


def _main() -> None:
    if sys.platform == "linux":  # A hung kernel may hold the interpreter's lock, so no thread could do this.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    faulthandler.enable(all_threads=False)
    with suppress(EOFError, ConnectionError):
        _serve(connect_to_parent())


if __name__ == "__main__":
    _main()
