"""Runs one check in this process, and says how it ended."""

import traceback
from pathlib import Path

import torch

from omnihal.conformance.results import Outcome, Status
from omnihal.platforms import Platform
from omnihal.platforms.conformance import Row, Unsupported
from omnihal.platforms.conformance.check import touch_device
from omnihal.platforms.errors import Error, describe


def run_check(check: Row, platform: Platform) -> Outcome:
    try:
        remark = check.run(platform)
        platform.synchronize()  # A device reports a fault late, and it belongs to this check.
        outcome = Outcome(Status.PASSED, remark or "")
    except Unsupported as error:
        outcome = Outcome(Status.UNSUPPORTED, str(error))
    except Exception as error:
        outcome = Outcome(Status.FAILED, cause(error))
    try:
        touch_device(platform)
    except Exception as error:
        before = f"{outcome.detail}; " if outcome.status is Status.FAILED else ""
        return Outcome(Status.FAILED, f"{before}it leaves the device unusable: {describe(error)}", fatal=True)
    return outcome


def cause(error: Exception) -> str:
    """Our errors say where they arose. Any other gets its innermost line outside torch."""
    if isinstance(error, Error):
        return describe(error)
    torch_folder = Path(torch.__file__).parent
    frames = traceback.extract_tb(error.__traceback__)
    frame = next(f for f in reversed(frames) if not Path(f.filename).is_relative_to(torch_folder))
    return f"{describe(error)} (at {frame.filename}:{frame.lineno})"
