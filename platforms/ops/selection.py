"""Chooses the kernel for an op and a spec, and keeps the reasons."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from omnihal.platforms.compiler import compiled_kernel
from omnihal.platforms.errors import describe
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.interface import Platform
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.ops.host_kernel import is_host_kernel
from omnihal.platforms.ops.op import Op, may_be_captured
from omnihal.platforms.ops.verdict_cache import VerdictCache
from omnihal.platforms.ops.verify import verify


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Choice:
    op: Op
    spec: Any
    kernel: Kernel | None
    """None runs the op's definition."""
    passed_over: tuple[str, ...]
    """`provider: reason` for each candidate that ranks higher."""
    eager_only: Kernel | None = None
    """A better kernel that cannot be captured. It takes the calls that are no part of a graph."""

    @property
    def provider(self) -> str:
        return self.kernel.provider if self.kernel else "its parts" if self.op.fuses else "reference"


def reason_to_decline(kernel: Kernel, spec: Any, simulated: bool) -> str | None:
    if spec.dtype not in kernel.dtypes:
        return f"does not take {dtype_name(spec.dtype)}"
    if kernel.native and simulated:
        return "not simulated"
    if getattr(spec, "fp8_cache", False) and not kernel.fp8_cache:
        return "does not take an FP8 cache"
    if getattr(spec, "page_size", kernel.page_size) % kernel.page_size:
        return f"needs pages of {kernel.page_size} tokens"
    return kernel.declines(spec)


class _Objection(NamedTuple):
    reason: str
    only_in_graphs: bool = False


class Selector:
    """An absent or declining kernel is ordinary selection. One that raises or disagrees is a fallback."""

    def __init__(
        self,
        platform: Platform,
        fallbacks: Fallbacks,
        *,
        fused: bool = True,
        graphs: bool = True,
        compile: bool = False,
    ) -> None:
        self.platform, self._info, self._fallbacks = platform, platform.info, fallbacks
        self._fused, self._compile = fused, compile
        self._capture = graphs and self._info.graphs
        self._verdicts = VerdictCache(self._info)
        self._candidates: dict[Op, list[Kernel]] = {}
        self.choices: dict[tuple[Op, Any], Choice] = {}

    def candidates(self, op: Op) -> list[Kernel]:
        if op not in self._candidates:
            try:
                kernels = list(self.platform.kernels(op.name)) if self._fused else []
            except Exception as error:
                self._fallbacks.report(f"the kernels for {op.name}", describe(error))
                kernels = []
            if self._compile and not op.fuses:
                kernels.append(compiled_kernel(op.definition))
            self._candidates[op] = kernels
        return self._candidates[op]

    def choose(self, op: Op, spec: Any) -> Choice:
        """The first call for a spec waits for the device, so it must come before any capture."""
        choice = self.choices.get((op, spec))
        if choice is None:
            choice = self.choices[op, spec] = self._first_that_works(op, spec)
        return choice

    def uncompiled(self, op: Op, spec: Any) -> Kernel | None:
        """The kernel that `choose` would try first, if that would mean compiling it."""
        if (op, spec) in self.choices:
            return None
        with suppress(Exception):  # `choose` reports it.
            first = next(
                k for k in self.candidates(op) if not reason_to_decline(k, spec, self._info.simulated)
            )
            capture = self._capture and first.capturable
            if first.jit and not self._verdicts.has_passed(op.name, first, spec, capture):
                return first
        return None

    def _first_that_works(self, op: Op, spec: Any) -> Choice:
        passed_over: list[str] = []
        eager_only = None
        for kernel in self.candidates(op):
            objection = self._objection(op, kernel, spec)
            if objection is None:
                return Choice(op, spec, kernel, tuple(passed_over), eager_only)
            if objection.only_in_graphs:
                eager_only = eager_only or kernel
            passed_over.append(f"{kernel.provider}: {objection.reason}")
        return Choice(op, spec, None, tuple(passed_over), eager_only)

    def _objection(self, op: Op, kernel: Kernel, spec: Any) -> _Objection | None:
        try:
            reason = reason_to_decline(kernel, spec, self._info.simulated)
        except Exception as error:
            return self._fail(op, kernel, spec, describe(error))
        if reason is not None:
            return _Objection(reason)
        capture = self._capture and kernel.capturable
        # A host kernel is the reference, which this device is known not to run.
        if not (is_host_kernel(kernel) or self._verdicts.has_passed(op.name, kernel, spec, capture)):
            verdict = verify(self.platform, op, kernel, spec, capture)
            if verdict.failure:
                return self._fail(op, kernel, spec, verdict.failure)
            if verdict.capture_failure:
                cause = f"usable, but not in a graph: {verdict.capture_failure}"
                return self._fail(op, kernel, spec, cause)._replace(only_in_graphs=True)
            self._verdicts.add(op.name, kernel, spec, capture)
        if self._capture and may_be_captured(spec) and not kernel.capturable:
            return _Objection("cannot be captured", only_in_graphs=True)
        return None

    def _fail(self, op: Op, kernel: Kernel, spec: Any, cause: str) -> _Objection:
        self._fallbacks.report(f"{kernel.provider} {op.name} in {dtype_name(spec.dtype)}", cause)
        return _Objection(f"failed: {cause}")
