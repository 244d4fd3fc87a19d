"""Fixed device buffers for what the host tells a step, so that a graph sees new values at each replay."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from omnihal.runtime.execution.snapshot_ring import StagingBuffers

Arrays = dict[str, NDArray[Any]]
Tensors = dict[str, Tensor]

_ALIGNMENT = 4  # Elements. Compiled kernels specialise on whether a pointer is a multiple of 16 bytes.


def padded(values: Sequence[Any], size: int, fill: float = 0, dtype: DTypeLike = np.int64) -> NDArray[Any]:
    return np.array([*values, *[fill] * (size - len(values))], dtype)


class StepInputs:
    """Named int64 and float32 arrays, sent in one copy for each type. Equal shapes go to equal places."""

    def __init__(self, largest: Sequence[Arrays], device: torch.device) -> None:
        self._buffers: dict[np.dtype[Any], Tensor] = {}
        for dtype, torch_dtype in ((np.dtype(np.int64), torch.int64), (np.dtype(np.float32), torch.float32)):
            size = max(
                sum(a.size + _ALIGNMENT for a in arrays.values() if a.dtype == dtype) for arrays in largest
            )
            self._buffers[dtype] = torch.zeros(size, dtype=torch_dtype, device=device)

    def load(self, staging: StagingBuffers, arrays: Arrays) -> Callable[[], Tensors]:
        """Queues the upload. The result makes the device views, which a replay has no need of."""
        starts, ends = {}, dict.fromkeys(self._buffers, 0)
        for name, array in arrays.items():
            starts[name] = ends[array.dtype]
            ends[array.dtype] += -(-array.size // _ALIGNMENT) * _ALIGNMENT
        packed = {dtype: np.zeros(end, dtype) for dtype, end in ends.items() if end}
        for name, array in arrays.items():
            packed[array.dtype][starts[name] : starts[name] + array.size] = array.ravel()
        for dtype, values in packed.items():
            staging.upload(self._buffers[dtype][: len(values)], values)
        return lambda: {
            name: self._buffers[array.dtype][starts[name] : starts[name] + array.size].view(array.shape)
            for name, array in arrays.items()
        }
