"""Rounds float weights to a quantised layout, on whichever device holds them."""

import math

import torch
from torch import Tensor

from omnihal.platforms.ops.float8 import LARGEST_FP8, to_fp8
from omnihal.platforms.ops.quantised_weight import MIDDLE_NIBBLE, QuantisedWeight

LARGEST = {"fp8": LARGEST_FP8, "int8": 127}
INT4_GROUP = 32
_INT4_PEAKS = (-8, -7, -7.5, -8.5)
"""The levels at which a group's largest weight is tried. Only the negative side reaches 8."""
_AT_A_TIME = 1 << 21


def quantise(weight: Tensor, layout: str, group: int | None = None) -> QuantisedWeight:
    """[outputs, inputs], with no zero points. By default a scale serves a whole row, or 32 inputs in int4."""
    outputs, inputs = weight.shape
    nibbles = layout == "int4"
    group = group or (math.gcd(inputs, INT4_GROUP) if nibbles else inputs)
    if inputs % group or inputs % (1 + nibbles):
        raise ValueError(f"{inputs} inputs do not fill whole bytes and groups of {group} in {layout}")
    values = weight.new_empty(
        outputs, inputs // (1 + nibbles), dtype=torch.int8 if layout == "int8" else torch.uint8
    )
    scales = weight.new_empty(outputs, inputs // group, dtype=torch.float16 if nibbles else torch.float32)
    step = max(_AT_A_TIME // inputs, 1)
    for start in range(0, 0 if weight.is_meta else outputs, step):
        rows = slice(start, start + step)
        groups = weight[rows].float().reshape(-1, inputs // group, group)
        scales[rows] = _int4_scales(groups) if nibbles else groups.abs().amax(-1) / LARGEST[layout]
        values[rows] = encode(_divided(groups, scales[rows].float()).flatten(1), layout)
    return QuantisedWeight(values, scales, None, layout)


def encode(levels: Tensor, layout: str) -> Tensor:
    """The bytes of the nearest values that the layout has, from float32."""
    if layout == "fp8":
        return to_fp8(levels)
    if layout == "int8":
        return levels.round().clamp_(-128, 127).to(torch.int8)
    nibbles = _nearest_int4(levels) + MIDDLE_NIBBLE
    return (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).to(torch.uint8)


def _divided(groups: Tensor, scales: Tensor) -> Tensor:
    return groups / scales.masked_fill(scales == 0, 1)[..., None]


def _nearest_int4(levels: Tensor) -> Tensor:
    return levels.round().clamp_(-MIDDLE_NIBBLE, MIDDLE_NIBBLE - 1)


def _int4_scales(groups: Tensor) -> Tensor:
    """Of a few roundings of each group, the least-squares scale of the one that leaves the least error.

    Large weights count for more. Plain least squares clips them, which raises a real model's perplexity.
    """
    highest, lowest = groups.amax(-1), groups.amin(-1)
    peaks = torch.where(highest > -lowest, highest, lowest)
    unit = _divided(groups, peaks)
    importance = (sizes := unit.abs()) + sizes.mean(-1, keepdim=True)
    best, most_explained = torch.zeros_like(peaks), torch.zeros_like(peaks)
    for peak in _INT4_PEAKS:
        levels = _nearest_int4(unit * peak)
        products = ((weighted := importance * levels) * unit).sum(-1)
        scales = products / (weighted * levels).sum(-1).clamp(min=1)
        best = torch.where(scales * products > most_explained, scales, best)
        most_explained = torch.maximum(scales * products, most_explained)
    return best * peaks
