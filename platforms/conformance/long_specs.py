"""Each op at the largest sizes of real models, where a grid, an index or a tile runs out.

The ops' own examples stay small, because every dtype and several seeds run them.
"""

from dataclasses import replace
from functools import partial

import torch

from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.attention import AttentionSpec, PagedSpec, fused_sample, paged_sample
from omnihal.platforms.ops.convolution import ConvSpec
from omnihal.platforms.ops.experts import ExpertsSpec, RouteSpec
from omnihal.platforms.ops.op import Op
from omnihal.platforms.ops.packed_attention import PackedSpec, packed_sample
from omnihal.platforms.ops.projection import MOST_ENTRIES, EmbedSpec, ProjectSpec, RowSpec
from omnihal.platforms.ops.quantised_projection import QuantisedSpec
from omnihal.platforms.ops.sampling import SampleSpec

F32 = torch.float32
_CONTEXT = 9000
_POOL = 70_000
"""More places in the cache than 16 bits can index."""
_DECODE = PagedSpec(F32, 1, 1, 32, 8, 128)
_WHOLE = _DECODE._replace(sequences=2, rows=256, causal=False, whole=True)

_SPECS = {
    "embed": (EmbedSpec(F32, 4096, 1, 128, MOST_ENTRIES),),
    "rms_norm": (RowSpec(F32, 4096, 128), RowSpec(F32, 2, 8192)),
    "swiglu": (RowSpec(F32, 4096, 256), RowSpec(F32, 2, 2 * 28672)),
    "project": (
        ProjectSpec(F32, 2, 151936, 64, norm=True),
        ProjectSpec(F32, 2, 256, 28672, residual=True),
        ProjectSpec(F32, 4096, 256, 128, norm=True, gated=True),
    ),
    "quantised_project": (
        QuantisedSpec(F32, 2, 151936, 64, "int8", 64, norm=True),
        QuantisedSpec(F32, 2, 256, 28672, "int4", 128, torch.float16, zeros=True, residual=True),
        QuantisedSpec(F32, 4096, 256, 128, "fp8", 128, norm=True, gated=True),
    ),
    "route": (RouteSpec(F32, 4096, 128, 8), RouteSpec(F32, 2, 512, 10)),
    "experts": (ExpertsSpec(F32, 4096, 128, 8, 32, 32), ExpertsSpec(F32, 1, 3, 2, 4096, 96)),
    "fp8_project": (QuantisedSpec(F32, 128, 64, 28672, "fp8", 28672, residual=True),),
    "rope_store": (PagedSpec(F32, 1, 4096, 2, 1, 32, norms=1),),
    "attention": (AttentionSpec(F32, 1024, 2, 1, 64),),
    "paged_attention": (_DECODE._replace(sequences=4), PagedSpec(F32, 1, 1024, 9, 3, 48)),
    "self_attention": (_DECODE._replace(norms=1), _WHOLE._replace(norms=2, slices=(64, 32, 32))),
    "packed_attention": (PackedSpec(F32, 512, 4, 2, 64, norms=1),),
    "sample": (SampleSpec(F32, 256, 3072, penalty=True),),
    "causal_conv": (ConvSpec(F32, 4096, 96, 7, 96, dilation=9, snake=True),),
}
_SAMPLES = {
    "rope_store": partial(fused_sample, context=_POOL),
    "paged_attention": partial(paged_sample, context=_CONTEXT),
    "self_attention": partial(fused_sample, context=_CONTEXT),
    "packed_attention": partial(packed_sample, context=_CONTEXT),
}

LONG: dict[Op, Op] = {
    OPS[name]: replace(OPS[name], examples=specs, sample=_SAMPLES.get(name, OPS[name].sample))
    for name, specs in _SPECS.items()
}
