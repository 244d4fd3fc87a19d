"""Compares a kernel with its op's reference, on the device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from omnihal.platforms.errors import describe
from omnihal.platforms.interface import Platform
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.ops.op import Op, may_be_captured
from omnihal.platforms.ops.random_tensors import RandomTensors

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Verdict:
    failure: str | None = None
    """Why the kernel is not usable."""
    capture_failure: str | None = None
    """Why a usable kernel cannot go in a graph."""


class Disagreement(Exception):
    pass


def verify(platform: Platform, op: Op, kernel: Kernel, spec: Any, capture: bool, seed: int = 0) -> Verdict:
    """Runs the kernel on a sample and, with `capture`, replays it on another. Needs the execution mode."""
    make = RandomTensors(platform.device, seed)
    try:
        arguments = op.sample(spec, make)
        before = _on_host(op.writes(*arguments))
        _compare(make, op, spec, seed, kernel.run(*arguments), arguments, before)
    except torch.OutOfMemoryError:
        raise  # It says nothing of the kernel, which the next call tries again.
    except Exception as error:
        return Verdict(failure=_cause(error))
    if capture and may_be_captured(spec):
        try:
            _verify_replay(platform, make, op, kernel, spec, arguments, seed + 1)
        except Exception as error:
            return Verdict(capture_failure=_cause(error))
    return Verdict()


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, Disagreement) else describe(error)


def _verify_replay(
    platform: Platform,
    make: RandomTensors,
    op: Op,
    kernel: Kernel,
    spec: Any,
    arguments: tuple[Any, ...],
    seed: int,
) -> None:
    with platform.capture() as graph:
        result = kernel.run(*arguments)
    try:
        fresh = op.sample(spec, make.again(seed))
        for target, source in zip(_changeable(arguments), _changeable(fresh), strict=True):
            if isinstance(target, Tensor):
                target.copy_(source)
            else:
                target[:] = source
        del fresh
        before = _on_host(op.writes(*arguments))
        if kernel.before_replay:
            kernel.before_replay(*arguments)
        graph.replay()
        _compare(make, op, spec, seed, result, arguments, before)
    finally:
        graph.release()


def _changeable(value: object) -> Iterator[Any]:
    """The tensors and host lists among nested arguments."""
    if isinstance(value, Tensor | list):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _changeable(item)


def _on_host(tensors: Any) -> list[Tensor]:
    return [tensor.to(HOST, copy=True) for tensor in tensors]


def _expected(op: Op, arguments: tuple[Any, ...]) -> list[Tensor]:
    return _on_host([op.reference(*arguments), *op.writes(*arguments)])


def _check_inputs(op: Op, arguments: tuple[Any, ...], unused: tuple[Any, ...]) -> None:
    """Compares on the device, with the sample that the reference needs anyway, so no weight is copied."""
    written = {id(tensor) for tensor in op.writes(*arguments)}
    for now, original in zip(_changeable(arguments), _changeable(unused), strict=True):
        if id(now) in written or now is original:
            continue
        if not (_equal(now, original) if isinstance(now, Tensor) else now == original):
            raise Disagreement("it changes an input that the reference only reads")


def _equal(a: Tensor, b: Tensor) -> bool:
    try:
        return torch.equal(a, b) or bool(_same(a, b).all())
    except NotImplementedError:  # No model needs these ops, so a young backend may lack them.
        return _equal(a.to(HOST), b.to(HOST))


def _compare(
    make: RandomTensors,
    op: Op,
    spec: Any,
    seed: int,
    result: Tensor,
    arguments: tuple[Any, ...],
    before: list[Tensor],
) -> None:
    actual = _on_host([result, *op.writes(*arguments)])
    unused = op.sample(spec, make.again(seed))
    _check_inputs(op, arguments, unused)
    try:
        expected = _expected(op, unused)
    except RuntimeError:
        # A kernel may exist just because the device lacks something that the reference uses.
        expected = _expected(op, op.sample(spec, RandomTensors(HOST, seed)))
    tolerance = op.tolerance(spec.dtype)
    compare(actual[0], expected[0], tolerance)
    for got, wanted, old in zip(actual[1:], expected[1:], before, strict=True):
        untouched = _same(wanted, old)
        if not _same(got, old)[untouched].all():
            raise Disagreement("it writes where the reference does not")
        compare(got[~untouched], wanted[~untouched], tolerance)


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def compare(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raises unless two host tensors agree: integers exactly, floats overall and at the worst element."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        raise Disagreement(
            f"it gives {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
        )
    if torch.equal(actual, expected):
        return
    if not expected.is_floating_point():
        raise Disagreement(f"{int((actual != expected).sum())} of {expected.numel()} values are wrong")
    wanted = expected.double()
    difference = actual.double() - wanted
    overall = float(difference.norm() / wanted.norm())
    worst = float(difference.abs().max() / wanted.abs().max())
    if not (overall <= tolerance and worst <= 4 * tolerance):
        error = f"{overall:.1e} (at worst {worst:.1e})"
        raise Disagreement(f"it is off the reference by {error}; {tolerance:.1e} is allowed")
