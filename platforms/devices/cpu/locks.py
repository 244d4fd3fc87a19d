"""Locks for the state that a process's models share."""

import os
import sys
import threading


def process_lock() -> threading.Lock:
    """It is free in a forked child, which lacks the thread that held it."""
    lock = threading.Lock()

    def free() -> None:
        if lock.locked():
            lock.release()

    if sys.platform != "win32":
        os.register_at_fork(after_in_child=free)
    return lock
