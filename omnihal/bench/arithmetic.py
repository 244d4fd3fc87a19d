"""How fast a device multiplies matrices, and how much of that a transformer needs."""

from functools import partial

import torch

from omnihal.bench.timing import best_seconds
from omnihal.models.transformer import TransformerConfig
from omnihal.platforms import Platform, WorkerSettings
from omnihal.platforms.ops.random_tensors import RandomTensors

SIDES = (256, 512, 1024, 2048, 4096, 8192)
LONG_ENOUGH = 0.01  # Seconds of one product.


def product_rate(platform: Platform, dtype: torch.dtype) -> float:
    """Operations a second: the best of ever larger square products. Zeros would flatter it."""
    best = 0.0
    with platform.configure_worker(0, WorkerSettings(dtype)), platform.execution_mode():
        for side in SIDES:
            matrix = RandomTensors(platform.device, 0).normal((side, side), dtype)
            seconds = best_seconds(platform, partial(torch.nn.functional.linear, matrix, matrix))
            best = max(best, 2 * side**3 / seconds)
            if seconds > LONG_ENOUGH:
                break
    return best


def operations(stack: TransformerConfig, rows: int, seen: float) -> float:
    """Of the layers' products and attention, for `rows` that each attend to `seen` on average."""
    return rows * (2 * stack.weights_per_token + 4 * seen * stack.layers * stack.heads * stack.head_dim)
