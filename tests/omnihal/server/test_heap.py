"""What the threads of many requests have freed goes back to the system."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heaps are set")

REQUESTS = """
import threading, psutil
from omnihal.server.heap import bound_free_memory

def request():
    with one_at_a_time:
        for _ in range(2):
            b"x" * (8 << 20)
    together.wait()

bound_free_memory()
one_at_a_time, together = threading.Lock(), threading.Barrier(16)
before = psutil.Process().memory_info().rss
threads = [threading.Thread(target=request) for _ in range(16)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print((psutil.Process().memory_info().rss - before) >> 20)
"""


def kept_mib(**variables):
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    return int(subprocess.check_output([sys.executable, "-c", REQUESTS], env=plain | variables))


def test_finished_requests_keep_no_memory():
    assert kept_mib() < 8


@pytest.mark.parametrize(
    "variables",
    [
        {"GLIBC_TUNABLES": "glibc.malloc.arena_max=32"},
        {
            "MALLOC_ARENA_MAX": "32",
            "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
            "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
        },
    ],
)
def test_the_users_own_settings_stand(variables):
    assert kept_mib(**variables) > 64
