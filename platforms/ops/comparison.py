"""Says whether two results agree. Large ones are compared on their device, which is far quicker."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

HOST = torch.device("cpu")
_LARGE = 1 << 16
_INTEGERS = {2: torch.int16, 4: torch.int32}

T = TypeVar("T")


class Disagreement(Exception):
    pass


def _where_quickest(function: Callable[..., T]) -> Callable[..., T]:
    """Runs a function of tensors on the host, unless they are large and their device has the ops for it."""

    @functools.wraps(function)
    def run(*arguments: Any) -> T:
        if arguments[0].numel() >= _LARGE:
            try:
                return function(*arguments)
            except RuntimeError:  # It lacks an op or the memory, or the tensors lie on two devices.
                pass
        return function(*(value.to(HOST) if isinstance(value, Tensor) else value for value in arguments))

    return run


def _differs(a: Tensor, b: Tensor) -> Tensor:
    """NaN counts as equal to NaN."""
    return (a != b) & ((a == a) | (b == b))


def _bits(x: Tensor) -> Tensor:
    """Unlike floats, these are equal where both are the same NaN."""
    return x.view(_INTEGERS[x.element_size()]) if x.is_floating_point() and x.numel() >= _LARGE else x


@_where_quickest
def identical(a: Tensor, b: Tensor) -> bool:
    return torch.equal(_bits(a), _bits(b)) or not bool(_differs(a, b).any())


@_where_quickest
def compare(actual: Tensor, expected: Tensor, tolerance: float) -> float:
    """Raises unless two tensors agree: integers exactly, floats overall and at the worst element.

    Returns the share of the tolerance that their difference takes.
    """
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        raise Disagreement(
            f"it gives {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
        )
    if torch.equal(actual, expected):
        return 0
    if not expected.is_floating_point():
        raise Disagreement(f"{int((actual != expected).sum())} of {expected.numel()} values are wrong")
    wanted = expected.float().abs()
    difference = (actual.float() - expected.float()).abs()
    worst = float(difference.amax() / wanted.amax())
    overall = float(difference.mul_(difference).sum() / wanted.mul_(wanted).sum()) ** 0.5
    if not (overall <= tolerance and worst <= 4 * tolerance):
        error = f"{overall:.1e} (at worst {worst:.1e})"
        raise Disagreement(f"it is off the reference by {error}; {tolerance:.1e} is allowed")
    return max(overall, worst / 4) / tolerance if worst else 0


@_where_quickest
def compare_written(actual: Tensor, expected: Tensor, before: Tensor, tolerance: float) -> float:
    """For an argument that is changed in place. What the reference leaves alone must stay as it was."""
    if before.is_floating_point() and before.numel() >= _LARGE:  # Few rows of a KV cache change.
        changes = (_bits(actual) ^ _bits(before)).bitwise_or_(_bits(expected) ^ _bits(before))
        rows = ((changes.amax(-1) != 0) | (changes.amin(-1) != 0)).flatten().nonzero()[:, 0]
        actual, expected, before = (
            x.flatten(0, -2).index_select(0, rows) for x in (actual, expected, before)
        )
    untouched = ~_differs(expected, before)
    if bool((untouched & _differs(actual, before)).any()):
        raise Disagreement("it writes where the reference does not")
    return compare(actual.masked_fill(untouched, 0), expected.masked_fill(untouched, 0), tolerance)
