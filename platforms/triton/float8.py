"""8-bit floats in uint8, as `ops/float8.py` defines them. `NATIVE` is `Chip.converts_fp8`."""

import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.quantised_weight import Weight


def values_and_scales(weight: Weight) -> tuple[Tensor, Tensor | None]:
    """As the arguments of a kernel whose weight is unquantised, or FP8 with a scale for each row."""
    return (weight, None) if isinstance(weight, Tensor) else (weight.values, weight.scales)


@triton.jit
def to_fp8(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """From float32. The chip's own conversion saturates too."""
    if NATIVE:
        code = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + (bits >> 20 & 1) + 0x7FFFF) >> 20) - (120 << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        unsigned = tl.where(x != x, 127, tl.where(size < 0.015625, subnormal, normal))
        code = (unsigned | x.to(tl.int32, bitcast=True) >> 24 & 128).to(tl.uint8)
    return code


@triton.jit
def from_fp8(codes: tl.tensor, DTYPE: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE:
        half = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # With one more bit of exponent, the same bits are a float16 that is 256 times too small.
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        bits = tl.where(codes & 127 == 127, 0x7FFF, bits).to(tl.int16)
        half = bits.to(tl.float16, bitcast=True) * 256
    return half.to(DTYPE)
