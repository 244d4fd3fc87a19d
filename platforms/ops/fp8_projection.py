"""The product with an FP8 weight in which the activations are rounded to FP8 too, for FP8 matrix units.

That moves a result by about 3%, so it is an op of its own, and not a kernel of `quantised_project`. Its
scales are powers of two, so every correct kernel rounds each activation alike, and the usual tolerance holds.
"""

import torch
from torch import Tensor

from omnihal.platforms.ops.float8 import from_fp8, to_fp8
from omnihal.platforms.ops.op import Op, Runner
from omnihal.platforms.ops.projection import Norm
from omnihal.platforms.ops.quantised_projection import QUANTISED_PROJECT, QuantisedSpec
from omnihal.platforms.ops.quantised_weight import QuantisedWeight

F32 = torch.float32


def fp8_project(
    run: Runner,
    x: Tensor,
    weight: QuantisedWeight,
    bias: Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: Tensor | None,
) -> Tensor:
    """A token's inputs share scales in the weight's groups. A scale puts their largest in [128, 256).

    The norm's weight is applied before the rounding, and its factor after it.
    """
    wide = x.float()
    groups = (wide if norm is None else wide * norm.weight.float()).view(len(x), -1, weight.group)
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
    scales = (peaks.view(torch.int32) & 0x7F800000).view(F32) * 2.0**-7
    rounded = (from_fp8(to_fp8(groups / scales)) * scales).view(x.shape)
    if norm is not None:
        rounded = rounded * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + norm.eps)
    return run(QUANTISED_PROJECT, rounded.to(x.dtype), weight, bias, None, gated, residual)


FP8_PROJECT = Op(
    "fp8_project",
    fp8_project,
    QUANTISED_PROJECT.spec,
    QUANTISED_PROJECT.sample,
    (
        QuantisedSpec(F32, 128, 96, 384, "fp8", 384, norm=True, gated=True),
        QuantisedSpec(F32, 128, 128, 512, "fp8", 128, bias=True, residual=True),
    ),
    QUANTISED_PROJECT.roundings,
    fuses=True,
)
