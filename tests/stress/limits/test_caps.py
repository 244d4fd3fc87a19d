import time

import pytest

from tests.stress.limits.caps import MIB, capped


def test_a_block_that_takes_too_much_memory_fails():
    with pytest.raises(AssertionError, match="memory"), capped(most_bytes=32 * MIB):
        held = b"a" * 64 * MIB
    del held


def test_a_block_that_takes_too_much_processor_time_fails():
    with pytest.raises(AssertionError, match="time"), capped(most_seconds=0.05):
        end = time.thread_time() + 0.2
        while time.thread_time() < end:
            pass
