"""The largest values that real models have, for the ops' samples.

In a trained text model the residual stream reaches 26,000 in one channel, gates reach 50, and attention
scores lie between -55 and 27. The samples go a little further, to where float32's `exp` overflows.

No outlier may dominate a result. An error is relative to the whole result, so the rounding of that one
value would then decide whether a correct kernel passes.
"""

import torch
from torch import Tensor

from omnihal.platforms.ops.random_tensors import RandomTensors

LARGEST_GATE = 100
_SINK_SCORE = 80
_COMMON_KEY = 16
_COMMON_SCORE = 60


def set_column(x: Tensor, column: int, value: float) -> None:
    x[..., column : column + 1].fill_(value)


def massive_activations(
    tokens: int, width: int, dtype: torch.dtype, gain: float, make: RandomTensors
) -> tuple[Tensor, Tensor]:
    """A norm's input with one massive channel, and its weight, which all but silences that channel.

    The result has a deviation of about `gain`. Other dtypes get values that float16 cannot hold.
    """
    peak, channel = 26_000 if dtype == torch.float16 else 200_000, make.choices.randrange(width)
    ratio = 2 * width**0.5
    x = make.normal((tokens, width), dtype, std=peak / ratio)
    weight = make.normal((width,), dtype, std=0.6 * gain, mean=2 * gain)
    set_column(x, channel, -peak)
    set_column(weight, channel, 2 * gain / ratio)
    return x, weight


def add_sinks(keys: Tensor, values: Tensor, places: Tensor, make: RandomTensors) -> None:
    """Gives these rows of [tokens, kv_heads, dim] a huge key in one channel, and small values.

    About half of the queries then attend to that token alone, and the others ignore it.
    """
    shape = (len(places), *keys.shape[1:])
    if not len(places):
        return
    sinks, places = make.normal(shape, keys.dtype), places.to(make.device)
    set_column(sinks, 1, _SINK_SCORE * shape[2] ** 0.5)
    keys.index_copy_(0, places, sinks)
    values.index_copy_(0, places, make.normal(shape, keys.dtype, std=0.1))


def add_common_key(keys: Tensor) -> None:
    """With `sample_queries`, this moves all of a query's scores far up or down, which a softmax cancels."""
    if keys.dtype != torch.float32:  # The scores' own rounding would take up float32's whole tolerance.
        set_column(keys, 0, _COMMON_KEY)


def sample_queries(shape: tuple[int, ...], dtype: torch.dtype, make: RandomTensors) -> Tensor:
    q = make.normal(shape, dtype, std=1.5)
    if make.outliers and dtype != torch.float32:
        deviation = _COMMON_SCORE / _COMMON_KEY * shape[-1] ** 0.5
        q[..., :1].copy_(make.normal((*shape[:-1], 1), dtype, std=deviation))
    return q
