"""A row for each aten op and dtype that the models use: the device's result against the CPU's."""

from functools import partial

import torch
from torch import Tensor

from omnihal.platforms.conformance.aten_cases import CASES, Case, Operands
from omnihal.platforms.conformance.kernels import candidates, objection
from omnihal.platforms.conformance.row import Row, Unsupported, require_close, working
from omnihal.platforms.interface import Platform
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.op import Op
from omnihal.platforms.ops.projection import PROJECT
from omnihal.platforms.ops.selection import dtype_name
from omnihal.platforms.ops.verify import HOST


def aten_rows() -> list[Row]:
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
    with working(platform, compute):
        expected = _results(case, dtype, HOST)
        try:
            for actual, wanted in zip(_results(case, dtype, platform.device), expected, strict=True):
                require_close(actual, wanted, "against the CPU", PROJECT.tolerance(compute))
        except Exception:
            if case.only_for and all(_has_kernels(platform, OPS[name]) for name in case.only_for):
                ops = " and ".join(case.only_for)
                raise Unsupported(f"it fails, and the kernels for {ops} make it unnecessary") from None
            raise


def _results(case: Case, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    results = case.call(Operands(dtype, device))
    return (results,) if isinstance(results, Tensor) else results


def _has_kernels(platform: Platform, op: Op) -> bool:
    """Whether selection never comes down to the reference. The kernels' own rows say if they are right."""
    info = platform.info
    kernels = [k for k in candidates(platform, op).values() if k.capturable or not info.graphs]
    specs = [spec._replace(dtype=dtype) for spec in op.examples for dtype in info.dtypes]
    return all(any(objection(info, kernel, spec) is None for kernel in kernels) for spec in specs)
