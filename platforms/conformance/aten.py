"""A check for each aten op and dtype that the models use: the device's result against the CPU's."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from omnihal.platforms.conformance.aten_cases import CASES, LARGE_CALLS, Case, Operands
from omnihal.platforms.conformance.check import Row, Unsupported, require_close, working
from omnihal.platforms.conformance.kernels import candidates, objection
from omnihal.platforms.interface import Platform
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.comparison import HOST
from omnihal.platforms.ops.op import Op
from omnihal.platforms.ops.projection import PROJECT
from omnihal.platforms.ops.selection import dtype_name


def aten_checks() -> list[Row]:
    return [
        Row(f"aten/{case.name}/{dtype_name(dtype)}", partial(_check, case, dtype), _remedy(case))
        for case in CASES
        for dtype in case.dtypes
    ]


def _remedy(case: Case) -> str:
    remedy = f"Implement aten::{case.name} in the backend, or register a fallback for it with torch.library"
    return remedy + (f", or offer kernels for: {', '.join(case.only_for)}." if case.only_for else ".")


def _check(case: Case, dtype: torch.dtype, platform: Platform) -> None:
    compute = dtype if dtype.is_floating_point else torch.float32
    calls = {"against the CPU": case}
    if case.name in LARGE_CALLS and dtype.is_floating_point:
        calls["at a real model's sizes and values"] = replace(case, call=LARGE_CALLS[case.name])
    with working(platform, compute):
        try:
            for subject, call in calls.items():
                expected = _results(call, dtype, HOST)
                for actual, wanted in zip(_results(call, dtype, platform.device), expected, strict=True):
                    require_close(actual, wanted, subject, PROJECT.tolerance(compute))
        except Exception:
            if case.only_for and all(_has_kernels(platform, OPS[name]) for name in case.only_for):
                ops = " and ".join(case.only_for)
                raise Unsupported(f"it fails, and the kernels for {ops} make it unnecessary") from None
            raise


def _results(case: Case, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    results = case.call(Operands(dtype, device))
    return (results,) if isinstance(results, Tensor) else results


def _has_kernels(platform: Platform, op: Op) -> bool:
    """Whether selection never comes down to the reference. The kernels' own checks say if they are right."""
    info = platform.info
    kernels = [k for k in candidates(platform, op).values() if k.capturable or not info.graphs]
    specs = [spec._replace(dtype=dtype) for spec in op.examples for dtype in info.dtypes]
    return all(any(objection(info, kernel, spec) is None for kernel in kernels) for spec in specs)
