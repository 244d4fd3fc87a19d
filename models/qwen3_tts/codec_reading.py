"""Reads the weights and sizes that the codec's encoder and decoder store in the same way."""

import math

import torch
from torch import Tensor

from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import Weights

MOST_CODEBOOKS = 256
_MOST_SAMPLES_PER_STEP = 2**14


def exact(weights: Weights, name: str, *shape: int) -> Tensor:
    """In float32, whatever the model's dtype."""
    return weights.take(name, *shape, dtype=torch.float32)


def read_entries(codebook: Weights, sums: str, size: int, width: int) -> Tensor:
    """[size, width]. An entry is stored as the sum of its cluster, beside the cluster's count."""
    return (
        exact(codebook, sums, size, width) / exact(codebook, "cluster_usage", size).clamp(min=1e-5)[:, None]
    )


def read_rates(config: Config, key: str) -> tuple[int, ...]:
    """The factor by which each of several layers changes the sample rate."""
    rates = config.integers(key)
    if len(rates) > 16 or not 0 < math.prod(rates) <= _MOST_SAMPLES_PER_STEP:
        config.refuse(key, f"which are not up to 16 rates with a product from 1 to {_MOST_SAMPLES_PER_STEP}")
    return rates
