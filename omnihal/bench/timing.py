"""Times work that is queued on a device."""

import time
from collections.abc import Callable

from omnihal.platforms import Platform

_TRIES, _CALLS = 3, 3


def best_seconds(platform: Platform, work: Callable[[], object]) -> float:
    """Of one call: the best of a few tries, each of which queues several."""

    def seconds() -> float:
        platform.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            work()
        platform.synchronize()
        return (time.perf_counter() - start) / _CALLS

    return min(seconds() for _ in range(_TRIES))
