"""Turns a captured op into the cheapest call that writes the same outputs again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from omnihal.platforms.sim import private
from omnihal.platforms.sim.state import HOST

# The commonest ops. torch's own functions for them parse arguments faster than the overloads do.
_BINARY = {
    "add",
    "sub",
    "mul",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "eq",
    "lt",
    "le",
    "gt",
    "ge",
    "mm",
}
_NUMBER_DTYPES = {(torch.int64, int), (torch.float32, float)}


@functools.cache
def _out_variant(op: Any) -> tuple[Callable[..., Any], list[str]] | None:
    """The overload that takes the same arguments and writes its results, and the names of those."""
    name = private.base_name(op)
    if op.namespace != "aten" or private.has_kernel("aten", op.name()[6:], "CompositeImplicitAutograd"):
        return None  # A composite's other overload may round differently.
    for overload in op.overloadpacket.overloads():
        candidate = private.find_op("aten", f"{name}.{overload}")
        arguments = private.arguments(candidate)
        outputs = [a for a in arguments if a.written and a.keyword_only and a.type == "Tensor"]
        if outputs and [a for a in arguments if a not in outputs] == private.arguments(op):
            return private.entry_point(candidate), [a.name for a in outputs]
    return None


def flatten(result: object) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [tensor for item in result for tensor in flatten(item)] if isinstance(result, tuple | list) else []


def replay_call(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: Sequence[Tensor | None]
) -> Callable[[], object]:
    """All tensors are host aliases. `outputs` has None where the op returns an argument that it wrote."""
    run = private.entry_point(op)
    if all(output is None for output in outputs):
        return functools.partial(run, *args, **kwargs)
    if outputs[0] is not None:
        name = private.base_name(op)
        if name in ("_to_copy", "clone"):
            return functools.partial(outputs[0].copy_, args[0])
        if name in ("arange", "scalar_tensor"):
            return functools.partial(outputs[0].copy_, outputs[0].clone())
        if name in _BINARY and len(args) == 2 and isinstance(args[0], Tensor) and not kwargs:
            left, right = args
            if (left.dtype, type(right)) in _NUMBER_DTYPES:  # Otherwise torch wraps it at each call.
                right = torch.scalar_tensor(right, dtype=left.dtype, device=HOST)
            return functools.partial(private.binding(name), left, right, out=outputs[0])
    variant = _out_variant(op)
    if variant and len(variant[1]) == len(outputs):
        return functools.partial(variant[0], *args, **kwargs, **dict(zip(variant[1], outputs, strict=True)))
    return functools.partial(run_and_copy, run, args, kwargs, outputs)


def run_and_copy(
    run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], outputs: Sequence[Tensor | None]
) -> None:
    for output, result in zip(outputs, flatten(run(*args, **kwargs)), strict=True):
        if output is not None:
            output.copy_(result)
