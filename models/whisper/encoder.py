"""Whisper's encoder: from spectrograms to the keys and values that the decoder attends to."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.models.whisper.decoder import Decoder
from omnihal.models.whisper.layers import Attention, LayerNorm, Mlp, StackConfig
from omnihal.models.whisper.spectrogram import FRAMES_PER_TOKEN
from omnihal.platforms.ops.float8 import to_fp8
from omnihal.platforms.ops.paged_batch import KVCache
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.loading.weights import Weights

_TAPS = 3


class _Convolution:
    """One matrix product, since vendors' convolutions round float32 to TF32 by default."""

    def __init__(self, weights: Weights, ops: OpTable, inputs: int, outputs: int, stride: int) -> None:
        self._ops, self._stride = ops, stride
        self.weight = weights.take("weight", outputs, inputs, _TAPS).transpose(1, 2).reshape(outputs, -1)
        self.bias = weights.take("bias", outputs)

    def __call__(self, x: Tensor) -> Tensor:
        """[sources, time, channels], with the activation."""
        (sources, time, _), padded = x.shape, F.pad(x, (0, 0, 1, 1))
        rows = torch.cat([padded[:, tap : tap + time : self._stride] for tap in range(_TAPS)], -1)
        y = F.gelu(self._ops.project(rows.flatten(0, 1), self.weight, self.bias))
        return y.view(sources, -1, len(self.bias))


class Encoder:
    def __init__(
        self, config: StackConfig, bands: int, weights: Weights, ops: OpTable, decoder: Decoder
    ) -> None:
        width, self._config, self._ops = config.width, config, ops
        self.shape: tuple[int, ...] = (FRAMES_PER_TOKEN * config.positions, bands)
        self.tokens = config.positions
        self.first = _Convolution(weights / "conv1", ops, bands, width, 1)
        self.second = _Convolution(weights / "conv2", ops, width, width, FRAMES_PER_TOKEN)
        self.positions = weights.take("embed_positions.weight", config.positions, width)
        layers = [weights / "layers" / index for index in range(config.layers)]
        self.layers = [(Attention(own, ops, "self_attn", width), Mlp(config, own, ops)) for own in layers]
        self.norm = LayerNorm(weights / "layer_norm", width)
        self._cross = [layer.cross for layer in decoder.layers]

    def encode(self, sources: Tensor, caches: Sequence[KVCache], pages: Tensor) -> None:
        x = (self.second(self.first(sources.to(self.positions.dtype))) + self.positions).flatten(0, 1)
        heads = (len(sources), self.tokens, self._config.heads, -1)
        for attention, mlp in self.layers:
            normed = attention.norm(x)
            q, k, v = (part(normed).view(heads) for part in (attention.query, attention.key, attention.value))
            x = mlp(attention.out(self._ops.attention(q, k, v).reshape(x.shape), x))
        padding = pages.shape[1] * caches[0].keys.shape[1] - self.tokens
        x = F.pad(self.norm(x).view(len(sources), self.tokens, -1), (0, 0, 0, padding)).flatten(0, 1)
        for cross, cache in zip(self._cross, caches, strict=True):
            for pool, project in ((cache.keys, cross.key), (cache.values, cross.value)):
                filled = project(x).view(-1, *pool.shape[1:])
                pool.index_copy_(0, pages.view(-1), to_fp8(filled) if cache.is_fp8 else filled)
