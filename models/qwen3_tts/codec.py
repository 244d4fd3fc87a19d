"""The codec's decoder. Nothing looks ahead, so chunks with their state give exactly the whole clip."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from omnihal.models.qwen3_tts.codec_layers import (
    ConvNext,
    ResidualUnit,
    State,
    StateLayout,
    Upsample,
    read_conv,
    read_snake,
)
from omnihal.models.qwen3_tts.codec_reading import exact, read_entries, read_rates
from omnihal.models.transformer import Transformer, TransformerConfig
from omnihal.platforms.ops.paged_batch import KVCache, PagedBatch
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.layers.linear import ColumnLinear
from omnihal.runtime.layers.pipeline import FrameShape
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import Weights


@dataclass(frozen=True)
class CodecConfig:
    stack: TransformerConfig
    codebooks: int
    codebook_size: int
    code_width: int
    latent_width: int
    channels: int
    latent_rates: tuple[int, ...]
    sample_rates: tuple[int, ...]
    """The upsampling of each block after the latent ones. Each halves the channels."""
    sample_rate: int

    @staticmethod
    def read(config: Config) -> "CodecConfig":
        decoder = config.section("decoder_config")
        decoder.only("num_semantic_quantizers", 1)
        window = decoder.integer("sliding_window", below=2**14)
        return CodecConfig(
            replace(TransformerConfig.read(decoder), layer_scales=True, window=window),
            decoder.integer("num_quantizers"),
            decoder.integer("codebook_size"),
            decoder.integer("codebook_dim"),
            decoder.integer("latent_dim"),
            decoder.integer("decoder_dim"),
            read_rates(decoder, "upsampling_ratios"),
            read_rates(decoder, "upsample_rates"),
            config.integer("output_sample_rate", low=4_000, below=384_001),
        )


class CodecDecoder:
    def __init__(self, config: CodecConfig, weights: Weights, ops: OpTable) -> None:
        latent, width, layout = config.latent_width, config.stack.width, StateLayout()
        self._ops = ops
        self.codebooks = _codebooks(config, weights / "quantizer")
        self.pre_conv = read_conv(weights / "pre_conv", ops, layout, config.code_width, latent, 3)
        transformer = weights / "pre_transformer"
        self.stack_in = ColumnLinear(transformer, ops, latent, {"input_proj": width}, bias=True)
        self.stack = Transformer(config.stack, transformer, ops)
        self.stack_out = ColumnLinear(transformer, ops, width, {"output_proj": latent}, bias=True)
        self.upsampler = _upsampler(config, weights, ops, layout)
        self.attention = self.stack.attention
        samples = math.prod(config.latent_rates + config.sample_rates)
        self.shape = FrameShape(config.codebooks, samples, config.sample_rate, layout.size)

    def decode(
        self, frames: Tensor, positions: Tensor, caches: Sequence[KVCache], batch: PagedBatch, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        streams, states = len(state), (state, torch.empty_like(state))
        rope = self.stack.rotary(positions)
        x = self._ops.embed(self.codebooks, frames)
        x = self.pre_conv(x.view(streams, -1, x.shape[1]), states).flatten(0, 1)
        x = self.stack_out(self.stack(self.stack_in(x), rope, caches, batch), self.stack.norm)
        x = x.view(streams, -1, x.shape[1])
        for layer in self.upsampler:
            x = layer(x, states)
        return x.view(len(frames), -1).clamp(-1, 1), states[1]


def _codebooks(config: CodecConfig, weights: Weights) -> Tensor:
    """[codebooks, entries, width], with each group's output projection folded in."""
    size, width, tables = config.codebook_size, config.code_width, []
    for name, count in (("rvq_first", 1), ("rvq_rest", config.codebooks - 1)):
        group = weights / name
        group.leave("input_proj.weight", "only quantising projects into the codebooks")
        projection = exact(group, "output_proj.weight", width, width // 2, 1)[..., 0]
        for index in range(count):
            book = group / f"vq.layers.{index}._codebook"
            entries = read_entries(book, "embedding_sum", size, width // 2)
            tables.append((entries @ projection.T).to(weights.dtype))
    return torch.stack(tables)


def _upsampler(
    config: CodecConfig, weights: Weights, ops: OpTable, layout: StateLayout
) -> list[Callable[[Tensor, State], Tensor]]:
    latent, channels = config.latent_width, config.channels
    layers: list[Callable[[Tensor, State], Tensor]] = []
    for index, rate in enumerate(config.latent_rates):
        pair = weights / "upsample" / index
        layers.append(Upsample(pair / 0, ops, layout, latent, latent, rate, taps=1))
        layers.append(ConvNext(pair / 1, ops, layout, latent))
    blocks = weights / "decoder"
    layers.append(read_conv(blocks / 0, ops, layout, latent, channels, 7))
    for index, rate in enumerate(config.sample_rates, 1):
        block = blocks / index / "block"
        snake = read_snake(block / 0, channels)
        layers.append(Upsample(block / 1, ops, layout, channels, channels // 2, rate, taps=2, snake=snake))
        channels //= 2
        layers += [
            ResidualUnit(block / at, ops, layout, channels, gap) for at, gap in ((2, 1), (3, 3), (4, 9))
        ]
    end = len(config.sample_rates) + 1
    snake = read_snake(blocks / end, channels)
    return [*layers, read_conv(blocks / (end + 1), ops, layout, channels, 1, 7, snake=snake)]
