"""The codec's encoder, which is Mimi's: strided convolutions, a transformer, and residual quantisers."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.models.qwen3_tts.codec_reading import MOST_CODEBOOKS, exact, read_entries, read_rates
from omnihal.models.qwen3_tts.encoder_layers import UnpaddedConv
from omnihal.models.rotary import Rotary, RotaryConfig
from omnihal.platforms.ops.paged_batch import Rope
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import Weights

_STEPS_PER_FRAME = 2
"""A step is one position of the transformer's input."""
_STEPS_AT_ONCE = 64
"""For the convolutions. At the released sizes, each activation of a whole minute would take 370 MB."""
_QUERIES_AT_ONCE = 256
_SHORTLIST = 8


@dataclass(frozen=True)
class CodecEncoderConfig:
    filters: int
    strides: tuple[int, ...]
    """Each doubles the channels."""
    first_taps: int
    residual_taps: int
    last_taps: int
    compression: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    head_dim: int
    eps: float
    rotary: RotaryConfig
    codebooks: int
    stored_codebooks: int
    codebook_size: int
    code_width: int

    @staticmethod
    def read(codec: Config) -> "CodecEncoderConfig":
        config = codec.section("encoder_config")
        width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        code_width, strides = config.integer("codebook_dim"), read_rates(config, "upsampling_ratios")[::-1]
        if code_width == width:
            config.refuse("codebook_dim", "and omnihal needs codes of another width than hidden_size")
        head_dim = config.integer("head_dim", width // heads)
        if head_dim % 2:
            config.refuse("head_dim", "and RoPE needs heads of an even size")
        frame = _STEPS_PER_FRAME * math.prod(strides)
        codec.only("encode_downsample_rate", frame)
        frame_rate = config.integer("sampling_rate", 24_000) / frame
        implemented = {
            "frame_rate": frame_rate,
            "_frame_rate": frame_rate,
            "audio_channels": 1,
            "use_causal_conv": True,
            "pad_mode": "constant",
            "num_residual_layers": 1,
            "use_conv_shortcut": False,
            "hidden_act": "gelu",
            "attention_bias": False,
            "num_key_value_heads": heads,
            "num_semantic_quantizers": 1,
            "vector_quantization_hidden_dimension": code_width,
        }
        for key, value in implemented.items():
            config.only(key, value)
        stored = config.integer("num_quantizers", 32, low=2, below=MOST_CODEBOOKS + 1)
        return CodecEncoderConfig(
            config.integer("num_filters"),
            strides,
            config.integer("kernel_size", 7),
            config.integer("residual_kernel_size", 3),
            config.integer("last_kernel_size", 3),
            config.integer("compress", 2),
            config.integer("num_hidden_layers"),
            width,
            config.integer("intermediate_size"),
            heads,
            head_dim,
            config.number("norm_eps", 1e-5),
            RotaryConfig.read(config),
            codec.integer("encoder_valid_num_quantizers", 16, below=stored + 1),
            stored,
            config.integer("codebook_size"),
            code_width,
        )

    @property
    def samples_per_frame(self) -> int:
        return _STEPS_PER_FRAME * math.prod(self.strides)


class CodecEncoder:
    def __init__(self, config: CodecEncoderConfig, weights: Weights) -> None:
        width, quantizer = config.width, weights / "quantizer"
        self._convolutions = _Convolutions(config, weights / "encoder.layers")
        self._rotary = Rotary(config.rotary, config.head_dim, weights.device)
        self._layers = [
            _Layer(config, weights / "encoder_transformer.layers" / at) for at in range(config.layers)
        ]
        self._downsample = UnpaddedConv(
            weights / "downsample.conv", width, width, 2 * _STEPS_PER_FRAME, _STEPS_PER_FRAME, bias=False
        )
        acoustic = config.codebooks - 1, config.stored_codebooks - 1
        self._quantizers = (
            _Quantizer(config, quantizer / "semantic_residual_vector_quantizer", 1, 1),
            _Quantizer(config, quantizer / "acoustic_residual_vector_quantizer", *acoustic),
        )

    def latent(self, waveform: Tensor) -> Tensor:
        """[samples] to [frames, width]."""
        x = self._convolutions(waveform[:, None])
        rope = self._rotary(torch.arange(len(x), device=x.device)[:, None])
        for layer in self._layers:
            x = layer(x, rope)
        # This convolution alone is padded with its edge values.
        return self._downsample(
            torch.cat([x[:1]] * _STEPS_PER_FRAME + [x] + [x[-1:]] * (_STEPS_PER_FRAME - 1))
        )

    def quantize(self, latent: Tensor) -> Tensor:
        """[frames, width] to int64 [frames, codebooks]."""
        return torch.stack([codes for quantizer in self._quantizers for codes in quantizer(latent)], 1)


def _causal(conv: UnpaddedConv, x: Tensor) -> Tensor:
    """Zeros go before the signal, and after it up to a whole stride."""
    before, after = conv.span - conv.stride, -len(x) % conv.stride
    zeros = torch.zeros(conv.span, x.shape[1], dtype=x.dtype, device=x.device)
    return conv(torch.cat([zeros[:before], x, zeros[:after]]))


class _Convolutions:
    def __init__(self, config: CodecEncoderConfig, weights: Weights) -> None:
        channels, self._blocks = config.filters, []
        self._first = UnpaddedConv(weights / "0.conv", 1, channels, config.first_taps)
        self._step, reach = 1, config.first_taps - 1  # Both count samples.
        for index, stride in enumerate(config.strides):
            unit, inner = weights / (3 * index + 1) / "block", channels // config.compression
            narrow = UnpaddedConv(unit / "1.conv", channels, inner, config.residual_taps)
            widen = UnpaddedConv(unit / "3.conv", inner, channels)
            down = UnpaddedConv(
                weights / (3 * index + 3) / "conv", channels, 2 * channels, 2 * stride, stride
            )
            self._blocks.append((narrow, widen, down))
            reach += (config.residual_taps - 1 + stride) * self._step
            channels, self._step = 2 * channels, self._step * stride
        last = weights / (3 * len(config.strides) + 2) / "conv"
        self._last = UnpaddedConv(last, channels, config.width, config.last_taps)
        self._context = -(-reach // self._step) + config.last_taps - 1
        """How many earlier steps' samples a step depends on."""

    def __call__(self, x: Tensor) -> Tensor:
        """[samples, 1] to [steps, width]. Pieces overlap by their reach, so the split changes nothing."""
        pieces = []
        for start in range(0, -(-len(x) // self._step), _STEPS_AT_ONCE):
            context = min(start, self._context)
            piece = x[(start - context) * self._step : (start + _STEPS_AT_ONCE) * self._step]
            pieces.append(self._run(piece)[context:])
        return torch.cat(pieces)

    def _run(self, x: Tensor) -> Tensor:
        x = _causal(self._first, x)
        for narrow, widen, down in self._blocks:
            x = x + widen(F.elu(_causal(narrow, F.elu(x))))
            x = _causal(down, F.elu(x))
        return _causal(self._last, F.elu(x))


class _Layer:
    def __init__(self, config: CodecEncoderConfig, weights: Weights) -> None:
        def norm(name: str) -> tuple[Tensor, Tensor]:
            return exact(weights / name, "weight", width), exact(weights / name, "bias", width)

        def scaled(name: str, inputs: int, scale: str) -> Tensor:
            factors = exact(weights / scale, "scale", width)
            return exact(weights / name, "weight", width, inputs) * factors[:, None]

        width, inner = config.width, config.heads * config.head_dim
        self._config = config
        self._attention_norm, self._mlp_norm = norm("input_layernorm"), norm("post_attention_layernorm")
        self._qkv = torch.cat([exact(weights, f"self_attn.{x}_proj.weight", inner, width) for x in "qkv"])
        self._out = scaled("self_attn.o_proj", inner, "self_attn_layer_scale")
        self._widen = exact(weights, "mlp.fc1.weight", config.mlp_width, width)
        self._narrow = scaled("mlp.fc2", config.mlp_width, "mlp_layer_scale")

    def __call__(self, x: Tensor, rope: Rope) -> Tensor:
        config = self._config
        qkv = F.linear(F.layer_norm(x, x.shape[1:], *self._attention_norm, config.eps), self._qkv)
        q, k, v = qkv.view(len(x), -1, config.head_dim).transpose(0, 1).split(config.heads)
        attended = _attend(_rotate(q, rope) * config.head_dim**-0.5, _rotate(k, rope), v)
        x = x + F.linear(attended.transpose(0, 1).flatten(1), self._out)
        y = F.layer_norm(x, x.shape[1:], *self._mlp_norm, config.eps)
        return x + F.linear(F.gelu(F.linear(y, self._widen)), self._narrow)


def _rotate(x: Tensor, rope: Rope) -> Tensor:
    low, high = x.split(x.shape[2] // 2, 2)
    return torch.cat([low * rope.cos - high * rope.sin, high * rope.cos + low * rope.sin], 2)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention over [heads, steps, head_dim].

    A step sees all before it, also past the config's `sliding_window` (10 s). So does the official eager
    path, which made the goldens; only the official flash path applies the window.
    """
    steps, blocks = torch.arange(q.shape[1], device=q.device), []
    for start in range(0, len(steps), _QUERIES_AT_ONCE):
        end = start + _QUERIES_AT_ONCE
        scores = q[:, start:end] @ k[:, :end].transpose(1, 2)
        later = steps[start:end, None] < steps[:end]
        blocks.append(scores.masked_fill(later, -math.inf).softmax(2) @ v[:, :end])
    return torch.cat(blocks, 1)


class _Quantizer:
    def __init__(self, config: CodecEncoderConfig, weights: Weights, used: int, stored: int) -> None:
        size, width = config.codebook_size, config.code_width
        weights.leave("output_proj", "only decoding projects out of the codebooks")
        self._project = UnpaddedConv(weights / "input_proj", config.width, width, bias=False)
        self._codebooks = []
        for index in range(used):
            book = weights / "layers" / index / "codebook"
            book.leave("initialized", "only training reads it")
            entries = read_entries(book, "embed_sum", size, width)
            self._codebooks.append((entries, (entries * entries).sum(1) * -0.5))
        for index in range(used, stored):
            weights.leave(f"layers.{index}", "a frame has fewer codes than the codec was trained with")

    def __call__(self, latent: Tensor) -> list[Tensor]:
        residual, codes = self._project(latent), []
        for entries, offsets in self._codebooks:
            codes.append(_nearest(residual, entries, offsets))
            residual = residual - entries.index_select(0, codes[-1])
        return codes


def _nearest(x: Tensor, entries: Tensor, offsets: Tensor) -> Tensor:
    """The index of each row's nearest entry. `offsets` is minus half of each entry's squared length.

    A product ranks the entries quickly, but loses small distances between long vectors to rounding. So it
    only draws up a shortlist, and true differences decide.
    """
    shortlist = F.linear(x, entries, offsets).topk(min(_SHORTLIST, len(entries))).indices
    gaps = entries.index_select(0, shortlist.flatten()).view(*shortlist.shape, -1) - x[:, None]
    return shortlist.gather(1, (gaps * gaps).sum(2).argmin(1, keepdim=True))[:, 0]
