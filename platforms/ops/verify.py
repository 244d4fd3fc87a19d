"""Compares a kernel with its op's reference, on the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from omnihal.platforms.errors import describe
from omnihal.platforms.interface import Platform
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.ops.comparison import HOST, Disagreement, compare, compare_written, identical
from omnihal.platforms.ops.op import LARGEST_BUCKET, Op, may_be_captured, size_field
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.scratch import watching_freed_memory

_growth_failures: dict[object, str | None] = {}
"""By kernel, for the life of the process: a buffer that has grown once does not show its fault again."""


@dataclass(frozen=True)
class Verdict:
    failure: str | None = None
    """Why the kernel is not usable."""
    capture_failure: str | None = None
    """Why a usable kernel cannot go in a graph."""
    error: float = field(default=0, compare=False)
    """The largest share of the op's tolerance that a usable kernel's results took."""


def verify(platform: Platform, op: Op, kernel: Kernel, spec: Any, capture: bool, seed: int = 0) -> Verdict:
    """Runs the kernel on a sample with outliers, and then on a plain one: with `capture`, as a replay.

    Needs the execution mode.
    """
    trial, capture_failure = Trial(platform, op, kernel, spec), None
    try:
        arguments, result = trial.run(seed, outliers=True)
        kept = result.clone()
        needs_plain_run = op.hides_errors or len(result) == 1
        if capture and may_be_captured(spec):
            capture_failure = _replay_failure(trial, arguments, seed + 1)
            needs_plain_run = capture_failure is not None  # The graph may not be to blame.
        del arguments
        if needs_plain_run:
            trial.run(seed + 1, outliers=False)
        if not identical(result, kept):
            raise Disagreement("its next call overwrites its result")
    except torch.OutOfMemoryError:
        raise  # It says nothing of the kernel, which the next call tries again.
    except Exception as error:
        return Verdict(failure=cause(error))
    return Verdict(capture_failure=capture_failure, error=trial.error)


def cause(error: Exception) -> str:
    return str(error) if isinstance(error, Disagreement) else describe(error)


class Trial:
    """One kernel at one spec. A wrong result raises `Disagreement`."""

    def __init__(self, platform: Platform, op: Op, kernel: Kernel, spec: Any) -> None:
        self.platform, self.op, self.kernel, self.spec = platform, op, kernel, spec
        whole_pages = kernel.reads_whole_pages(getattr(spec, "page_size", 0))
        self._make = RandomTensors(platform.device, whole_pages=whole_pages)
        self.error = 0.0

    def run(self, seed: int, outliers: bool) -> tuple[tuple[Any, ...], Tensor]:
        """An eager call's arguments and result."""
        arguments = self.op.sample(self.spec, self._make.again(seed, outliers))
        unused = self._copied(arguments)
        result = self.kernel.run(*arguments)
        self._judge(result, arguments, unused, seed, outliers)
        return arguments, result

    def run_at(self, size: int) -> bool:
        """Calls the kernel in another bucket, with no comparison. False if it declines."""
        spec = self.spec._replace(**{size_field(self.spec): size})
        if self.kernel.declines(spec):
            return False
        self.kernel.run(*self.op.sample(spec, self._make.again(0)))
        return True

    @contextmanager
    def captured(self, arguments: tuple[Any, ...]) -> Iterator[Callable[[int, int], None]]:
        """Gives a function that replays on a seed's plain sample, among so many marks of each size."""
        with self.platform.capture() as graph:
            result = self.kernel.run(*arguments)

        def replay(seed: int, marks: int) -> None:
            with watching_freed_memory(self.platform.device, marks) if marks else nullcontext():
                fresh = self.op.sample(self.spec, self._make.again(seed))
                for target, source in zip(_changeable(arguments), _changeable(fresh), strict=True):
                    if not isinstance(target, Tensor):
                        target[:] = source
                    elif target is not source:
                        target.copy_(source)
                if self.kernel.before_replay:
                    self.kernel.before_replay(*arguments)
                graph.replay()
                self._judge(result, arguments, fresh, seed, outliers=False)

        try:
            yield replay
        finally:
            graph.release()

    def _copied(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if self._make.shares(value) else value.clone()
        if isinstance(value, tuple):
            items = [self._copied(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        return list(value) if isinstance(value, list) else value

    def _judge(
        self, result: Tensor, arguments: tuple[Any, ...], unused: tuple[Any, ...], seed: int, outliers: bool
    ) -> None:
        """`unused` holds what `arguments` held before the call."""
        op, tolerance = self.op, self.op.tolerance(self.spec.dtype)
        _check_inputs(op, arguments, unused)
        before = [tensor.clone() for tensor in op.writes(*unused)]
        try:
            expected = op.reference(*unused)
        except RuntimeError:
            # A kernel may exist just because the device lacks something that the reference uses.
            unused = op.sample(self.spec, RandomTensors(HOST, seed, self._make.whole_pages, outliers))
            expected = op.reference(*unused)
        self.error = max(self.error, compare(result, expected, tolerance))
        for written in zip(op.writes(*arguments), op.writes(*unused), before, strict=True):
            self.error = max(self.error, compare_written(*written, tolerance))


def _replay_failure(trial: Trial, arguments: tuple[Any, ...], seed: int) -> str | None:
    """A kernel's first graph must also outlast a larger call, unless that call would need compiling."""
    kernel, size = trial.kernel, getattr(trial.spec, size_field(trial.spec))
    function = getattr(kernel.run, "func", kernel.run)
    key = (trial.platform.device, trial.op.name, kernel.provider, getattr(function, "__code__", None))
    if known := _growth_failures.get(key):
        return known
    try:
        with trial.captured(arguments) as replay:
            replay(seed, 0)
            if key not in _growth_failures and not kernel.jit and size < LARGEST_BUCKET:
                with suppress(Exception):  # A failure there is for that bucket's own comparison to report.
                    if not trial.run_at(max(2 * size, 16)):
                        return None
                _growth_failures[key] = _growth_failure(replay, seed)
    except Exception as error:
        return cause(error)
    return _growth_failures.get(key)


def _growth_failure(replay: Callable[[int, int], None], seed: int) -> str | None:
    try:
        replay(seed, 4)
    except torch.OutOfMemoryError:
        return None
    except Exception as error:
        return f"after a larger call, {cause(error)}"
    return None


def _changeable(value: object) -> Iterator[Any]:
    """The tensors and host lists among nested arguments."""
    if isinstance(value, Tensor | list):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _changeable(item)


def _check_inputs(op: Op, arguments: tuple[Any, ...], unused: tuple[Any, ...]) -> None:
    written = {id(tensor) for tensor in op.writes(*arguments)}
    for now, original in zip(_changeable(arguments), _changeable(unused), strict=True):
        if id(now) in written or now is original:
            continue
        if not (identical(now, original) if isinstance(now, Tensor) else now == original):
            raise Disagreement("it changes an input that the reference only reads")
