"""Turns a captured op into the cheapest call that writes the same outputs again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from omnihal.platforms.sim import private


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
    if outputs[0] is not None and private.base_name(op) in ("_to_copy", "clone"):
        return functools.partial(outputs[0].copy_, args[0])
    variant = _out_variant(op)
    if variant and len(variant[1]) == len(outputs):
        return functools.partial(variant[0], *args, **kwargs, **dict(zip(variant[1], outputs, strict=True)))
    return functools.partial(_run_and_copy, run, args, kwargs, outputs)


def _run_and_copy(
    run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], outputs: Sequence[Tensor | None]
) -> None:
    for output, result in zip(outputs, flatten(run(*args, **kwargs)), strict=True):
        if output is not None:
            output.copy_(result)
