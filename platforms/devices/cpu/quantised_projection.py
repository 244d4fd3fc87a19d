"""The product with a quantised weight, through c/quantised.c."""

from torch import Tensor

from omnihal.platforms.devices.cpu.huge_pages import use_huge_pages
from omnihal.platforms.devices.cpu.launch import Argument, launch
from omnihal.platforms.devices.cpu.projection import F32, launch_product
from omnihal.platforms.ops.projection import Norm, gain_and_eps
from omnihal.platforms.ops.quantised_projection import QuantisedSpec
from omnihal.platforms.ops.quantised_weight import QuantisedWeight

LAYOUTS = {"fp8": 0, "int8": 1, "int4": 2}
CHUNK, ARRANGED_CHUNK = 128, 160  # With the widest vectors: a chunk's inputs, and the floats that hold it.
MOST_GROUPS = 1024
"""A unit's scales lie on a thread's stack."""


def project(
    x: Tensor,
    weight: QuantisedWeight,
    bias: Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: Tensor | None,
) -> Tensor:
    out, (arranged, own) = x.new_empty(len(x), weight.shape[0] // (1 + gated)), operands(x, weight, norm)
    launch_product("quantised_matmul", x.shape[1], bias, residual, out, gated, arranged, *own)
    return out


def operands(x: Tensor, weight: QuantisedWeight, norm: Norm | None) -> tuple[Tensor, tuple[Argument, ...]]:
    """`x` as `quantised_matmul` reads it, and the arguments that follow it."""
    (outputs, inputs), groups, layout = weight.shape, weight.scales.shape[1], LAYOUTS[weight.layout]
    if x.shape[1] != inputs or len(weight.scales) != outputs:
        raise ValueError(f"a weight of {list(weight.shape)} does not fit its input or its scales")
    stride = -(-inputs // CHUNK) * ARRANGED_CHUNK
    arranged = x.new_empty(len(x), stride, dtype=F32)
    gain, eps = gain_and_eps(norm)
    form = (F32 if gain is None else gain.dtype, layout, weight.zeros is not None, inputs, weight.group)
    launch("arrange", len(x), inputs, x.contiguous(), gain, arranged, x.dtype, *form, stride, eps)
    values, scales, zeros, _ = weight.apply(Tensor.contiguous)
    use_huge_pages(values)
    return arranged, (values, scales, zeros, layout, scales.dtype, inputs, groups, stride)


def declines(spec: QuantisedSpec) -> str | None:
    return form_declines(spec.layout, spec.group, spec.inputs)


def form_declines(layout: str, group: int, inputs: int) -> str | None:
    unit = 32 if layout == "int4" else CHUNK
    if inputs < CHUNK:
        return f"needs at least {CHUNK} inputs"
    if group != inputs and (group % unit or inputs > MOST_GROUPS * group):
        return f"needs at most {MOST_GROUPS} groups, of a multiple of {unit} inputs"
    return None
