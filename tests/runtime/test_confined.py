"""A confined script's process: one for many calls, and none after a close."""

import os
import signal
from contextlib import closing

import psutil
import pytest

from omnihal.runtime import confined
from omnihal.runtime.confined import Confined, Raised

SCRIPT = """
import os
def answer(number):
    return [1 / number, os.getpid()]
"""


@pytest.fixture
def call(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with closing(Confined(tmp_path / "script.py")) as call:
        yield call


def test_one_process_answers_until_the_close_and_outlives_an_error(call):
    _, pid = call(1)
    with pytest.raises(Raised, match="ZeroDivisionError"):
        call(0)
    assert call(2) == [0.5, pid]
    call.close()
    assert not psutil.pid_exists(pid)


def test_a_process_that_was_killed_between_calls_is_replaced(call):
    _, pid = call(1)
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert call(2)[0] == 0.5


def test_the_reply_to_an_interrupted_call_reaches_no_other(call, monkeypatch):
    def interrupted(child, request):
        child._process.stdin.write(request)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(confined._Child, "ask", interrupted)
        call(2)
    assert call(4)[0] == 0.25
