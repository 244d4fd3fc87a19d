"""What the two encoders share. Signals are float32 [time, channels], whatever the model's dtype."""

import torch.nn.functional as F
from torch import Tensor

from omnihal.models.qwen3_tts.codec_reading import exact
from omnihal.runtime.loading.weights import Weights


class UnpaddedConv:
    """A convolution as one matrix product.

    Vendors' convolutions plan anew for each length, and by default round float32 to TF32.
    """

    def __init__(
        self,
        weights: Weights,
        inputs: int,
        outputs: int,
        taps: int = 1,
        stride: int = 1,
        dilation: int = 1,
        bias: bool = True,
    ) -> None:
        self.weight = exact(weights, "weight", outputs, inputs, taps).flatten(1)
        self.bias = exact(weights, "bias", outputs) if bias else None
        self.span, self.stride, self._dilation = (taps - 1) * dilation + 1, stride, dilation

    def __call__(self, x: Tensor) -> Tensor:
        windows = x.unfold(0, self.span, self.stride)[:, :, :: self._dilation]
        return F.linear(windows.flatten(1), self.weight, self.bias)
