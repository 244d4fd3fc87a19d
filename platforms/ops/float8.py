"""8-bit floats (e4m3fn) held as uint8, so that a device needs no dtype for them.

A byte has a sign, four bits of exponent with a bias of 7, and three of mantissa. There is no infinity.
"""

import math

import torch
from torch import Tensor

LARGEST_FP8 = 448.0
_NAN = 127
_REBIAS = (127 - 7) << 3
"""float32's bias less this format's, as it lies in a byte."""


def to_fp8(x: Tensor) -> Tensor:
    """Rounds to the nearest, ties to even. Values past the range saturate, and only NaN becomes NaN."""
    wide = x.float()
    size = wide.abs().clamp(max=LARGEST_FP8)
    bits = size.view(torch.int32)
    normal = ((bits + (bits >> 20 & 1) + 0x7FFFF) >> 20) - _REBIAS
    subnormal = (size + 2.0**14).view(torch.int32) & 15  # The sum's last place is worth 2 ** -9.
    code = torch.where(size < 2.0**-6, subnormal, normal).masked_fill(wide != wide, _NAN)
    return (code + (wide.view(torch.int32) >> 24 & 128)).to(torch.uint8)


def from_fp8(codes: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Exact in every float dtype. It reads a table of all 256 values, made with ops that every port has."""
    code = torch.arange(_NAN + 1, dtype=torch.int32, device=codes.device)
    powers = ((code & 120).float() * (math.log(2) / 8)).exp() + 2.0**23 - 2.0**23  # The sum rounds them.
    sizes = torch.where(code < 8, code.float() * 2, ((code & 7) + 8).float() * powers) * 2.0**-10
    sizes = sizes.masked_fill(code >= _NAN, torch.nan)
    values = torch.cat([sizes, sizes * -1]).to(dtype)
    return values.index_select(0, codes.int().view(-1)).view(codes.shape)
