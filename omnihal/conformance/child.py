"""The program of a child process: opens the platform, lists the rows, and runs those that it is sent."""

import ctypes
import faulthandler
import os
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from omnihal.conformance.results import Device, Entry, Opened, Outcome, Refused, Status, Target

_PR_SET_PDEATHSIG = 1


def _serve(connection: Connection) -> None:
    from omnihal.conformance.models import model_rows
    from omnihal.conformance.outcome import cause, run_row
    from omnihal.platforms import open_platform
    from omnihal.platforms.conformance import platform_rows
    from omnihal.platforms.conformance.row import touch_device
    from omnihal.platforms.errors import DeviceUnavailable

    target: Target = connection.recv()
    try:
        platform = open_platform(target.device, target.simulate)
        info = platform.info
        device = Device(info.name, info.hardware, info.simulated or target.simulated, dict(info.versions))
        rows = {row.name: row for row in (*platform_rows(platform), *model_rows(platform, target))}
        touch_device(platform)
    except DeviceUnavailable as error:
        connection.send(Refused(str(error)))
        return
    except Exception as error:
        traceback.print_exc()
        connection.send(Outcome(Status.FAILED, cause(error), fatal=True))
        return
    connection.send(Opened(device, tuple(Entry(r.name, r.remedy, r.exclusive) for r in rows.values())))
    while True:
        connection.send(run_row(rows[connection.recv()], platform))


def _main(descriptor: int) -> None:
    if sys.platform == "linux":  # A hung kernel may hold the interpreter's lock, so no thread could do this.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    faulthandler.enable(all_threads=False)
    os.set_inheritable(descriptor, False)
    os.set_blocking(descriptor, True)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(descriptor))


if __name__ == "__main__":
    _main(int(sys.argv[1]))
