"""The record of a quantised weight, into which every checkpoint format converts without loss."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omnihal.platforms.ops.float8 import from_fp8

MIDDLE_NIBBLE = 8


class QuantisedWeight(NamedTuple):
    """`(value - zero) * scale`, where a row's inputs share a scale and a zero point in equal groups.

    All tensors are contiguous. They may have leading dimensions, such as one for experts.
    """

    values: Tensor
    """For `fp8`, uint8 [outputs, inputs]: e4m3fn's bytes, since some devices lack that dtype. For `int8`,
    int8 [outputs, inputs]. For `int4`, uint8 [outputs, inputs / 2]: unsigned nibbles, the low one first."""
    scales: Tensor
    """[outputs, groups], in any float dtype. Each row has its own, so that rows can be cut and stacked."""
    zeros: Tensor | None
    """int8 [outputs, groups]. None stands for 8 in `int4`, and otherwise for 0."""
    layout: str
    """`fp8`, `int8` or `int4`."""

    @staticmethod
    def of_blocks(
        values: Tensor, scales: Tensor, zeros: Tensor | None, layout: str, block: tuple[int, int]
    ) -> "QuantisedWeight":
        """From a scale for each `block` of (outputs, inputs). The last blocks may be cut short."""
        outputs, inputs = QuantisedWeight(values, scales, zeros, layout).shape
        group = inputs if block[1] >= inputs else math.gcd(block[1], inputs)

        def spread(blocks: Tensor) -> Tensor:
            rows = blocks.repeat_interleave(block[0], 0)[:outputs]
            return rows.repeat_interleave(block[1] // group, 1)[:, : inputs // group].contiguous()

        return QuantisedWeight(
            values.contiguous(), spread(scales), None if zeros is None else spread(zeros), layout
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.values.shape[:-1], self.values.shape[-1] * self._per_byte

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes + (0 if self.zeros is None else self.zeros.nbytes)

    @property
    def _per_byte(self) -> int:
        return 2 if self.layout == "int4" else 1

    @property
    def _usual_zero(self) -> int:
        return MIDDLE_NIBBLE if self.layout == "int4" else 0

    def apply(self, change: Callable[[Tensor], Tensor]) -> "QuantisedWeight":
        """Changes each tensor alike: to select rows, say, or to move them to a device."""
        zeros = None if self.zeros is None else change(self.zeros)
        return QuantisedWeight(change(self.values), change(self.scales), zeros, self.layout)

    def columns(self, start: int, stop: int) -> "QuantisedWeight":
        """A copy of some inputs. Where the bounds cut through groups, its groups are smaller."""
        if start % self._per_byte or stop % self._per_byte:
            raise ValueError(f"4-bit weights are cut at even inputs, and not at {start} and {stop}")
        if start // self.group == (stop - 1) // self.group:
            whole, groups = self, slice(start // self.group, start // self.group + 1)
        else:
            whole = self._in_groups_of(math.gcd(self.group, start, stop))
            groups = slice(start // whole.group, stop // whole.group)
        values = self.values[..., start // self._per_byte : stop // self._per_byte]
        part = whole.apply(lambda tensor: tensor[..., groups])._replace(values=values)
        return part.apply(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        """Computed in float32 and rounded once. It is safe to capture."""
        levels = _DECODERS[self.layout](self.values).view(*self.scales.shape, self.group)
        if self.zeros is not None:
            levels = levels - self.zeros.float()[..., None]
        elif self._usual_zero:
            levels = levels - self._usual_zero
        return (levels * self.scales.float()[..., None]).view(self.shape).to(dtype)

    def _in_groups_of(self, group: int) -> "QuantisedWeight":
        finer = self._replace(values=self.scales).apply(
            lambda t: t.repeat_interleave(self.group // group, -1)
        )
        return finer._replace(values=self.values)

    def _with_zeros(self) -> "QuantisedWeight":
        usual = torch.full_like(self.scales, self._usual_zero, dtype=torch.int8)
        return self._replace(zeros=usual) if self.zeros is None else self


Weight = Tensor | QuantisedWeight


def concatenate(weights: Sequence[Weight]) -> Weight:
    """Stacks the rows of weights that have one layout, or none."""
    if len(weights) == 1:
        return weights[0]
    layouts = {weight.layout if isinstance(weight, QuantisedWeight) else "unquantised" for weight in weights}
    if len(layouts) > 1:
        raise ValueError(f"{' and '.join(sorted(layouts))} weights cannot be stacked into one product")
    parts = [weight for weight in weights if isinstance(weight, QuantisedWeight)]
    if not parts:
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
    group = math.gcd(*(part.group for part in parts))
    parts = [part._in_groups_of(group) for part in parts]
    if any(part.zeros is not None for part in parts):
        parts = [part._with_zeros() for part in parts]
    dtype = functools.reduce(torch.promote_types, (part.scales.dtype for part in parts))
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return QuantisedWeight(
        torch.cat([part.values for part in parts]),
        torch.cat([part.scales.to(dtype) for part in parts]),
        torch.cat(zeros) if zeros else None,
        layouts.pop(),
    )


def _from_nibbles(values: Tensor) -> Tensor:
    pairs = values.int()
    return torch.stack([(pairs & 0x0F).float(), (pairs & 0xF0).float() * (1 / 16)], -1)


_DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "fp8": from_fp8,
    "int8": Tensor.float,
    "int4": _from_nibbles,
}
