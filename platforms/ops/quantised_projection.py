"""The matrix product with a quantised weight, which stays packed in memory."""

from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omnihal.platforms.ops.op import Op, Runner, bucket
from omnihal.platforms.ops.projection import PROJECT, RMS_NORM, SWIGLU, Norm, ProjectSpec, project_sample
from omnihal.platforms.ops.quantise import encode
from omnihal.platforms.ops.quantised_weight import MIDDLE_NIBBLE, QuantisedWeight
from omnihal.platforms.ops.random_tensors import RandomTensors

F32, F16 = torch.float32, torch.float16
MOST_DEQUANTISED = 1 << 24
"""The weights that the reference unpacks at a time."""
_DEVIATIONS = {"fp8": 130, "int8": 40, "int4": 3}
"""Of a real weight's values, whose largest reach the ends of the layout's range."""


class QuantisedSpec(NamedTuple):
    dtype: torch.dtype
    tokens: int
    outputs: int
    """The weight's rows: twice the result's width when gated."""
    inputs: int
    layout: str
    group: int
    """The inputs that share a scale. It divides `inputs`, and may equal it."""
    scale_dtype: torch.dtype = F32
    zeros: bool = False
    bias: bool = False
    norm: bool = False
    gated: bool = False
    residual: bool = False


def quantised_project(
    run: Runner,
    x: Tensor,
    weight: QuantisedWeight,
    bias: Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: Tensor | None,
) -> Tensor:
    """`project` with the dequantised weight. The activations keep their precision."""
    outputs, inputs = weight.shape
    step = max(MOST_DEQUANTISED // inputs, 1)
    if outputs <= step:
        return run(PROJECT, x, weight.dequantise(x.dtype), bias, norm, gated, residual)
    if norm is not None:
        x = run(RMS_NORM, x, *norm)

    def product(rows: slice) -> Tensor:
        part = weight.apply(itemgetter(rows)).dequantise(x.dtype)
        return run(PROJECT, x, part, None if bias is None else bias[rows], None, False, None)

    y = torch.cat([product(slice(start, start + step)) for start in range(0, outputs, step)], 1)
    if gated:
        y = run(SWIGLU, y)
    return y if residual is None else residual + y


def _spec(
    x: Tensor,
    weight: QuantisedWeight,
    bias: Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: Tensor | None,
) -> QuantisedSpec:
    outputs, inputs = weight.shape
    form = (weight.layout, weight.group, weight.scales.dtype, weight.zeros is not None)
    flags = (bias is not None, norm is not None, gated, residual is not None)
    return QuantisedSpec(x.dtype, bucket(x.shape[0]), outputs, inputs, *form, *flags)


def random_quantised(
    make: RandomTensors,
    outputs: int,
    inputs: int,
    layout: str,
    group: int,
    scale_dtype: torch.dtype = F32,
    zeros: bool = False,
    mean: float = 0,
) -> QuantisedWeight:
    """Dequantised, it is much like `make.weight`. Each group has its own scale and zero point."""
    deviation, nibbles, groups = _DEVIATIONS[layout], layout == "int4", (outputs, inputs // group)
    scale = inputs**-0.5 / deviation

    def values(normal: Tensor) -> Tensor:
        levels = normal * deviation + mean / scale
        return encode(torch.stack([levels, levels.roll(1)], 1).view(-1) if nibbles else levels, layout)

    def scales(normal: Tensor) -> Tensor:
        signs = 1 if mean else normal.roll(1).sign()  # Mixed signs would cancel the mean.
        return ((1 + normal / 4).clamp(0.5, 1.5) * signs * scale).to(scale_dtype)

    def points(normal: Tensor) -> Tensor:
        spread = 0 if mean else deviation / 2
        return ((normal * spread).round().clamp(-2 * spread, 2 * spread) + nibbles * MIDDLE_NIBBLE).char()

    return QuantisedWeight(
        make.encoded((outputs, inputs // (1 + nibbles)), values, shared_as=layout),
        make.encoded(groups, scales),
        make.encoded(groups, points) if zeros else None,
        layout,
    )


def _sample(spec: QuantisedSpec, make: RandomTensors) -> tuple[Any, ...]:
    plain = ProjectSpec(*(getattr(spec, name) for name in ProjectSpec._fields))
    form = (spec.layout, spec.group, spec.scale_dtype, spec.zeros)
    return project_sample(plain, make, partial(random_quantised, make, spec.outputs, spec.inputs, *form))


QUANTISED_PROJECT = Op(
    "quantised_project",
    quantised_project,
    _spec,
    _sample,
    (
        QuantisedSpec(F32, 1, 1024, 1024, "int4", 32, F16, norm=True),
        QuantisedSpec(F32, 1, 256, 3072, "fp8", 128, residual=True),
        QuantisedSpec(F32, 2, 512, 576, "int8", 576, norm=True, gated=True),
        QuantisedSpec(F32, 1, 77, 200, "int8", 200, bias=True, norm=True),
        QuantisedSpec(F32, 4, 90, 384, "int4", 128, F16, zeros=True, bias=True, gated=True, residual=True),
        QuantisedSpec(F32, 8, 90, 192, "int8", 64, F16, zeros=True, residual=True),
        QuantisedSpec(F32, 64, 200, 576, "int4", 32, F16, residual=True),
        QuantisedSpec(F32, 16, 90, 72, "fp8", 72, bias=True, norm=True, gated=True),
    ),
    roundings=3.5,
    fuses=True,
)
