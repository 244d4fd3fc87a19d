"""How fast a device reads its memory, which sets the floor for a decode step."""

import time

import torch

from omnihal.platforms import Platform, WorkerSettings

BUFFER_BYTES = 2**31  # Far past any cache.


def read_bandwidth(platform: Platform) -> float:
    """Bytes a second: the best of a few matrix-vector products and sums over one large buffer."""
    with platform.configure_worker(0, WorkerSettings(torch.float32)), platform.execution_mode():
        rows = max(min(BUFFER_BYTES, platform.memory().free // 16) // (4 * 4096), 1)
        matrix = torch.ones(rows, 4096, device=platform.device)
        best = float("inf")
        for read in [lambda: matrix.sum(), lambda: matrix @ matrix[0]] * 3:
            platform.synchronize()
            start = time.perf_counter()
            for _ in range(3):
                read()
            platform.synchronize()
            best = min(best, (time.perf_counter() - start) / 3)
    return rows * 4096 * 4 / best
