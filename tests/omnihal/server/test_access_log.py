import subprocess
import sys

import pytest

pytest.importorskip("fastapi")

FLOOD = """
from omnihal.server import access_log
access_log.to_standard_output()
for _ in range(3 * access_log.MOST_WAITING_LINES):
    access_log.record({}, "req_1", 404, 0.0)
"""


def test_a_pipe_that_nobody_reads_holds_up_neither_requests_nor_the_exit():
    with subprocess.Popen([sys.executable, "-c", FLOOD], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()
        assert process.stdout.readline().endswith(" req_1 - - - 404 0.000s\n")
