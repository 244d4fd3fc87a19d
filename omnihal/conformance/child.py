"""The program of a child process: opens the platform, lists the checks, and runs those that it is sent."""

import ctypes
import faulthandler
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from omnihal.conformance.checkpoint import checkpoint_checks
from omnihal.conformance.models import model_checks
from omnihal.conformance.outcome import cause, run_check
from omnihal.conformance.results import Device, Entry, Opened, Outcome, Refused, Status, Target
from omnihal.conformance.warm_ups import warm_ups
from omnihal.platforms import Platform, open_platform, simulation
from omnihal.platforms.conformance import Row, platform_rows
from omnihal.platforms.conformance.check import touch_device
from omnihal.platforms.cross_compile.cards import find_card
from omnihal.platforms.cross_compile.checks import compile_checks, triton_version
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.runtime.worker.child_link import connect_to_parent

_PR_SET_PDEATHSIG = 1


def _serve(connection: Connection) -> None:
    target: Target = connection.recv()
    try:
        platform, device, checks, extras = (
            _open(target) if target.compile_for is None else _open_card(target.compile_for)
        )
        opened = Opened(device, _entries(checks), _entries(extras), _free_bytes(platform))
    except DeviceUnavailable as error:
        connection.send(Refused(str(error)))
        return
    except Exception as error:
        connection.send(Outcome(Status.FAILED, cause(error), fatal=True))
        return
    connection.send(opened)
    by_name = {check.name: check for check in checks + extras}
    while True:
        connection.send(run_check(by_name[connection.recv()], platform))


def _open(target: Target) -> tuple[Platform, Device, list[Row], list[Row]]:
    """The platform, what the report says of it, its checks and its warm-ups."""
    platform = open_platform(target.device, target.simulate)
    checks, extras = [*platform_rows(platform), *model_checks(platform, target)], list(warm_ups(platform))
    if target.model is not None:
        checks += checkpoint_checks(platform, target.model)
    touch_device(platform)
    return platform, _device(platform), checks, extras


def _open_card(name: str) -> tuple[Platform, Device, list[Row], list[Row]]:
    card = find_card(name)
    device = Device(card.name, card.hardware, False, {"triton": triton_version()}, compiled_only=True)
    return Platform(), device, list(compile_checks(card)), []


def _device(platform: Platform) -> Device:
    """A plugin's word is not enough to call a device real."""
    info = platform.info
    simulated = info.simulated or simulation.simulated_device() is not None
    return Device(info.name, info.hardware, simulated, {name: str(v) for name, v in info.versions})


def _entries(checks: list[Row]) -> tuple[Entry, ...]:
    return tuple(
        Entry(check.name, check.remedy, check.exclusive, check.last, check.first) for check in checks
    )


def _free_bytes(platform: Platform) -> int:
    try:
        return int(platform.memory().free)
    except Exception:  # Its own check reports that.
        return 0


def _main() -> None:
    if sys.platform == "linux":  # A hung kernel may hold the interpreter's lock, so no thread could do this.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    faulthandler.enable(all_threads=False)
    with suppress(EOFError, ConnectionError):
        _serve(connect_to_parent())


if __name__ == "__main__":
    _main()
