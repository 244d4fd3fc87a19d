"""Sizes of real models that, between them, reach every Triton kernel and each kind of tile.

Most are those of a 0.6B language model. `8b` marks a larger one, `30b` one with experts, and
`codec` a decoder of audio.
"""

from typing import Any

import torch

from omnihal.platforms.ops.attention import PagedSpec
from omnihal.platforms.ops.convolution import ConvSpec
from omnihal.platforms.ops.experts import ExpertsSpec, Form, RouteSpec
from omnihal.platforms.ops.packed_attention import PackedSpec
from omnihal.platforms.ops.projection import EmbedSpec, ProjectSpec, RowSpec
from omnihal.platforms.ops.quantised_projection import QuantisedSpec
from omnihal.platforms.ops.sampling import SampleSpec

HALF = torch.bfloat16
"""Stands for the card's own 16-bit dtype."""

_DECODE = PagedSpec(HALF, 1, 1, 16, 8, 128, norms=1)
_IMAGE = PagedSpec(HALF, 1, 1024, 32, 8, 128, causal=False, norms=2, slices=(64, 32, 32), whole=True)
_EXPERTS = ExpertsSpec(HALF, 1, 128, 8, 2048, 768)
_PACKED_EXPERTS = _EXPERTS._replace(
    experts=16, gate_up=Form("fp8", 128), down=Form("int4", 128, torch.float16, zeros=True)
)

SHAPES: dict[str, dict[str, Any]] = {
    "embed": {"text": EmbedSpec(HALF, 1, 1, 1024), "codes": EmbedSpec(HALF, 64, 15, 1024)},
    "rms_norm": {"8b": RowSpec(HALF, 512, 4096)},
    "swiglu": {"prefill": RowSpec(HALF, 512, 6144)},
    "project": {
        "codec-qkv-1": ProjectSpec(HALF, 1, 3072, 512, norm=True),
        "out-1": ProjectSpec(HALF, 1, 1024, 2048, residual=True),
        "qkv-1-float32": ProjectSpec(torch.float32, 1, 4096, 1024, norm=True),
        "8b-down-1": ProjectSpec(HALF, 1, 4096, 12288, residual=True),
        "8b-up-2": ProjectSpec(HALF, 2, 24576, 4096, norm=True, gated=True),
        "up-4": ProjectSpec(HALF, 4, 6144, 1024, norm=True, gated=True),
        "out-8": ProjectSpec(HALF, 8, 1024, 2048, residual=True),
        "down-16": ProjectSpec(HALF, 16, 1024, 3072, residual=True),
        "qkv-32": ProjectSpec(HALF, 32, 4096, 1024, norm=True),
        "8b-qkv-64": ProjectSpec(HALF, 64, 6144, 4096, norm=True),
        "8b-up-64": ProjectSpec(HALF, 64, 24576, 4096, norm=True, gated=True),
    },
    "route": {"30b-1": RouteSpec(HALF, 1, 128, 8)},
    "experts": {
        "30b-1": _EXPERTS,
        "quantised-1": _PACKED_EXPERTS,
        "30b-32": _EXPERTS._replace(tokens=32),
        "quantised-64": _PACKED_EXPERTS._replace(tokens=64),
        "30b-2048": _EXPERTS._replace(tokens=2048),
    },
    "quantised_project": {
        "fp8-8b-up-1": QuantisedSpec(HALF, 1, 24576, 4096, "fp8", 4096, norm=True, gated=True),
        "int4-8b-down-1": QuantisedSpec(HALF, 1, 4096, 12288, "int4", 32, torch.float16, residual=True),
        "fp8-qkv-1": QuantisedSpec(HALF, 1, 4096, 1024, "fp8", 1024, norm=True),
        "fp8-down-8": QuantisedSpec(HALF, 8, 1024, 3072, "fp8", 3072, residual=True),
        "int4-8b-out-32": QuantisedSpec(HALF, 32, 4096, 4096, "int4", 32, torch.float16, residual=True),
        "int8-out-4": QuantisedSpec(HALF, 4, 1024, 1024, "int8", 1024, residual=True),
        "fp8-8b-out-16": QuantisedSpec(HALF, 16, 4096, 4096, "fp8", 128, residual=True),
        "int4-8b-up-256": QuantisedSpec(HALF, 256, 24576, 4096, "int4", 32, torch.float16, zeros=True),
        "int4-8b-up-512": QuantisedSpec(HALF, 512, 24576, 4096, "int4", 32, torch.float16, gated=True),
    },
    "fp8_project": {
        "8b-qkv-512": QuantisedSpec(HALF, 512, 6144, 4096, "fp8", 4096, norm=True),
        "8b-up-512": QuantisedSpec(HALF, 512, 24576, 4096, "fp8", 4096, norm=True, gated=True),
        "blocks-8b-down-512": QuantisedSpec(HALF, 512, 4096, 12288, "fp8", 128, residual=True),
    },
    "rope_store": {"decode": _DECODE, "8b-image": _IMAGE},
    "paged_attention": {
        "decode-128": _DECODE._replace(sequences=128, norms=0),
        "cross-prefill-16": PagedSpec(HALF, 1, 16, 20, 20, 64, causal=False),
    },
    "self_attention": {
        "decode-1": _DECODE,
        "decode-1-float32": _DECODE._replace(dtype=torch.float32),
        "decode-32": _DECODE._replace(sequences=32),
        "decode-256": _DECODE._replace(sequences=256),
        "decode-1-fp8": _DECODE._replace(fp8_cache=True),
        "prefill-64": _DECODE._replace(rows=64),
        "prefill-64-float32": _DECODE._replace(dtype=torch.float32, rows=64),
        "codec": PagedSpec(HALF, 2, 8, 16, 16, 64, window=72),
        "8b-image": _IMAGE,
    },
    "packed_attention": {
        "step-2048": PackedSpec(HALF, 2048, 16, 8, 128, norms=1),
        "step-2048-fp8": PackedSpec(HALF, 2048, 16, 8, 128, norms=1, fp8_cache=True),
    },
    "sample": {
        "codes": SampleSpec(HALF, 8, 3072, penalty=True, allowed=True),
        "text": SampleSpec(HALF, 8, 151936, penalty=True, allowed=True),
    },
    "causal_conv": {
        "codec-first": ConvSpec(HALF, 1, 1024, 3, 512),
        "codec-384": ConvSpec(HALF, 4096, 384, 7, 384, dilation=9, snake=True),
        "codec-192": ConvSpec(HALF, 2048, 192, 7, 192, dilation=3, snake=True),
        "codec-192-long": ConvSpec(HALF, 4096, 192, 7, 192, dilation=3, snake=True),
        "codec-96": ConvSpec(HALF, 4096, 96, 7, 96, dilation=3, snake=True),
        "codec-last": ConvSpec(HALF, 4096, 1, 7, 96, snake=True),
    },
}
"""By op, then by the name of the check. A number at its end counts tokens, or a convolution's channels."""
