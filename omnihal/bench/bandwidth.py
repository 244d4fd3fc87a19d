"""How fast a device reads its memory, which sets the floor for a decode step."""

import torch

from omnihal.bench.timing import best_seconds
from omnihal.platforms import Platform, WorkerSettings

BUFFER_BYTES = 2**31  # Far past any cache.


def read_bandwidth(platform: Platform) -> float:
    """Bytes a second: the best of a few matrix-vector products and sums over one large buffer."""
    with platform.configure_worker(0, WorkerSettings(torch.float32)), platform.execution_mode():
        rows = max(min(BUFFER_BYTES, platform.memory().free // 16) // (4 * 4096), 1)
        matrix = torch.ones(rows, 4096, device=platform.device)
        seconds = min(best_seconds(platform, matrix.sum), best_seconds(platform, lambda: matrix @ matrix[0]))
    return matrix.nbytes / seconds
