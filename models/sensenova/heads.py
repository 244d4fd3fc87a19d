"""Tokens to pixels. A head takes hidden states [rows, columns, hidden], and gives [height, width, 3]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.models.sensenova.vision import Dense
from omnihal.runtime.loading.weights import Weights

PIXEL_HEAD_PATCH = 16
"""Its three shuffles enlarge by 2, 2 and 8."""
_PIXEL_WIDTH, _MLP_WIDTH = 1024, 4096  # No config states these.


def _spread(squares: Tensor) -> Tensor:
    """[rows, columns, side, side, channels] to [rows x side, columns x side, channels]."""
    rows, columns, side, _, channels = squares.shape
    return squares.transpose(1, 2).reshape(rows * side, columns * side, channels)


def _shuffle(x: Tensor, side: int) -> Tensor:
    """torch's pixel shuffle, with channels last."""
    return _spread(x.view(*x.shape[:2], -1, side, side).permute(0, 1, 3, 4, 2))


def _windows(x: Tensor) -> Tensor:
    """Each 3 by 3 neighbourhood. Vendors' convolutions plan anew for each size, and round float32 to TF32."""
    rows, columns, channels = x.shape
    padded = torch.zeros(rows + 2, columns + 2, channels, dtype=x.dtype, device=x.device)
    padded[1:-1, 1:-1].copy_(x)
    return padded.unfold(0, 3, 1).unfold(1, 3, 1).permute(0, 1, 3, 4, 2).reshape(rows, columns, -1)


class PixelHead:
    def __init__(self, weights: Weights, hidden: int) -> None:
        self.first = Dense(weights / "conv1", _PIXEL_WIDTH, hidden // 4, (3, 3))
        self.second = Dense(weights / "conv2", 3 * 8 * 8, _PIXEL_WIDTH // 4, (3, 3))

    def __call__(self, x: Tensor) -> Tensor:
        x = F.gelu(self.first(_windows(_shuffle(x, 2))))
        return _shuffle(self.second(_windows(_shuffle(x, 2))), 8)


class MlpHead:
    def __init__(self, weights: Weights, hidden: int, side: int) -> None:
        self.first, self._side = Dense(weights / 0, _MLP_WIDTH, hidden), side
        self.second = Dense(weights / 2, side * side * 3, _MLP_WIDTH)

    def __call__(self, x: Tensor) -> Tensor:
        return _spread(self.second(F.gelu(self.first(x))).view(*x.shape[:2], self._side, self._side, 3))
