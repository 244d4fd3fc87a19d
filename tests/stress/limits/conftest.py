"""Each test feeds a limit of docs/using/limits.md an input past it."""

import faulthandler
import resource
import sys

import psutil
import pytest

from tests.stress.limits.caps import MIB


@pytest.fixture(autouse=True)
def backstop():
    """A limit that is missing must not hang the run or take the machine's memory."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 4096 * MIB, before[1]))
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
    resource.setrlimit(resource.RLIMIT_DATA, before)
