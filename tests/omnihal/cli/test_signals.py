"""A command that is told to end cleans up, as after Ctrl-C."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.speech_cases import CUSTOM_VOICE

HIDE_CURSOR, SHOW_CURSOR = b"\x1b[?25l", b"\x1b[?25h"


def read(terminal):
    try:
        return os.read(terminal, 4096)
    except OSError:  # Its other end is closed.
        return b""


@pytest.mark.slow
def test_a_terminated_command_leaves_no_unfinished_file_and_gives_the_cursor_back(tmp_path):
    (path := tmp_path / "out.wav").write_bytes(b"old")
    arguments = ["speak", CUSTOM_VOICE, "Hi.", "-o", path, "--device", "cpu", "--kernels", "reference"]
    endless = ["--ignore-eos", "--max-frames", "30000"]
    terminal, stderr = pty.openpty()
    command = [sys.executable, "-m", "omnihal", *arguments, *endless]
    with subprocess.Popen(command, stderr=stderr, env=os.environ | {"TERM": "xterm"}) as child:
        os.close(stderr)
        shown = b""
        while b"Spoken" not in shown and (more := read(terminal)):
            shown += more
        child.terminate()
        while more := read(terminal):
            shown += more
    os.close(terminal)
    assert child.returncode == 128 + signal.SIGTERM and b"Traceback" not in shown
    assert shown.rindex(SHOW_CURSOR) > shown.rindex(HIDE_CURSOR)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_the_command_starts_where_there_is_no_hang_up_signal():
    program = "import signal; del signal.SIGHUP; import omnihal.cli; omnihal.cli.main()"
    done = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True)
    assert done.stdout.startswith("omnihal "), done.stderr
