"""A confined script's process: one for many calls, and none after a close."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from omnihal.runtime import confined
from omnihal.runtime.confined import Confined, Raised, TooCostly

SCRIPT = """
import os, signal, time
def answer(number):
    if number == 7:
        os.kill(os.getppid(), signal.SIGUSR1)
        time.sleep(1)
    while number < 0:
        pass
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
    assert not psutil.pid_exists(call(1)[1])


def test_a_process_that_was_killed_between_calls_is_replaced(call):
    _, pid = call(1)
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert call(2)[0] == 0.5


def test_the_reply_to_an_interrupted_call_reaches_no_other(call, request):
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    with pytest.raises(KeyboardInterrupt):
        call(7)
    assert call(4)[0] == 0.25


def test_a_system_without_limits_or_timers_still_answers_and_caps_the_time(call, monkeypatch):
    windows = "import signal, sys; sys.modules['resource'] = None; del signal.setitimer, signal.SIGPROF"
    popen = subprocess.Popen

    def as_on_windows(command, **options):
        at = command.index("-c") + 1
        return popen([*command[:at], f"{windows}\n{command[at]}", *command[at + 1 :]], **options)

    monkeypatch.setattr(subprocess, "Popen", as_on_windows)
    monkeypatch.setattr(confined, "MOST_SECONDS", 0.5)
    monkeypatch.delattr(signal, "SIGPROF")
    assert call(2)[0] == 0.5
    with pytest.raises(TooCostly):
        call(-1)


def test_a_waiting_process_holds_nothing_of_the_last_call(tmp_path):
    (tmp_path / "script.py").write_text("import os\ndef answer(text): return os.getpid(), text")
    with closing(Confined(tmp_path / "script.py")) as call:
        process = psutil.Process(call("")[0])
        most, deadline = process.memory_info().rss + 3 * 2**24, time.monotonic() + 10
        call("a" * 2**25)
        while process.memory_info().rss > most:
            assert time.monotonic() < deadline
            time.sleep(0.01)


FORK_IN_A_CALL = """
import os, pathlib, signal, sys, threading
from omnihal.runtime.confined import Confined
folder = pathlib.Path(sys.argv[1])
call, replies = Confined(folder / "script.py"), []
thread = threading.Thread(target=lambda: replies.append(call(str(folder / "pipe"))))
thread.start()
with open(folder / "pipe", "w") as pipe:  # It opens once the call is under way.
    if not os.fork():
        signal.alarm(10)
        sys.exit(call(os.devnull) != "")
    status = os.wait()[1]
    pipe.write("mine")
thread.join()
assert (status, replies) == (0, ["mine"]), (status, replies)
"""


def test_a_fork_made_in_the_middle_of_a_call_calls_and_exits_on_its_own(tmp_path):
    (tmp_path / "script.py").write_text("def answer(path): return open(path).read()")
    os.mkfifo(tmp_path / "pipe")
    subprocess.run([sys.executable, "-c", FORK_IN_A_CALL, tmp_path], check=True, timeout=60)
