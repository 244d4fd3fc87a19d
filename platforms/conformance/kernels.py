"""Checks each candidate kernel and dtype against the reference, eagerly and replayed, with no cache."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from omnihal.platforms.conformance.check import Failed, Row, Unsupported, working
from omnihal.platforms.conformance.long_specs import LONG
from omnihal.platforms.interface import Platform, PlatformInfo
from omnihal.platforms.kernel import FLOAT_DTYPES, Kernel
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.comparison import Disagreement
from omnihal.platforms.ops.op import LARGEST_BUCKET, Op, describe_sizes, may_be_captured, size_field
from omnihal.platforms.ops.sampling import SAMPLE
from omnihal.platforms.ops.selection import dtype_name, reason_to_decline
from omnihal.platforms.ops.verify import Trial, verify

SEEDS = (0, 2)
SINGLE_ROW_SEEDS = (0, 1, 2, 5, 7, 19)
"""A sample of one row has one kind of sampling settings. These seeds give every kind."""
_MOST_SEQUENCES = 1024
_MARKS = 16

_REMEDY = (
    "Fix the kernel, or have it decline these sizes (Kernel.declines) or this dtype (Kernel.dtypes). "
    "If only the graph fails, look for a read to the host or a length baked into the launch."
)
_SCRATCH_REMEDY = (
    "A graph keeps the addresses that it captured. Allocate scratch memory in each call, or keep every "
    "buffer that a larger one replaces."
)


def candidates(platform: Platform, op: Op) -> dict[str, Kernel]:
    """By a name fit for a check. Empty where `kernels` is broken, which its own check reports."""
    named: dict[str, Kernel] = {}
    try:
        for rank, kernel in enumerate(platform.kernels(op.name), 1):
            name = re.sub(r"[^\w.-]+", "-", kernel.provider)
            named[f"{name}-{rank}" if name in named else name] = kernel
    except Exception:
        return {}
    return named


def objection(info: PlatformInfo, kernel: Kernel, spec: Any) -> str | None:
    """Why selection would pass the kernel over, at the page size that it asks for."""
    return reason_to_decline(kernel, _paged_for(kernel, spec), info.simulated)


def _paged_for(kernel: Kernel, spec: Any) -> Any:
    fits = getattr(spec, "page_size", kernel.page_size) % kernel.page_size == 0
    return spec if fits else spec._replace(page_size=math.lcm(spec.page_size, kernel.page_size))


def kernel_checks(platform: Platform) -> Iterator[Row]:
    for op in OPS.values():
        for name, kernel in candidates(platform, op).items():
            for dtype in FLOAT_DTYPES:
                check = partial(_check, op, kernel, dtype)
                yield Row(f"kernel/{op.name}/{name}/{dtype_name(dtype)}", check, _REMEDY)
            if op in LONG:
                yield Row(f"kernel/{op.name}/{name}/long", partial(_check_long, LONG[op], kernel), _REMEDY)
            scratch = partial(_check_scratch, op, kernel)
            yield Row(f"kernel/{op.name}/{name}/scratch", scratch, _SCRATCH_REMEDY, first=True)


def _usual_dtype(info: PlatformInfo, kernel: Kernel) -> torch.dtype:
    """The device's default, unless the kernel takes only others."""
    taken = (dtype for dtype in (info.default_dtype, *info.dtypes) if dtype in kernel.dtypes)
    return next(taken, info.default_dtype)


def _taken_examples(info: PlatformInfo, op: Op, kernel: Kernel, dtype: torch.dtype) -> list[Any]:
    specs = [_paged_for(kernel, example._replace(dtype=dtype)) for example in op.examples]
    reasons = [objection(info, kernel, spec) for spec in specs]
    if all(reasons):
        raise Unsupported(reasons[0])
    return [spec for spec, reason in zip(specs, reasons, strict=True) if not reason]


def _check_long(op: Op, kernel: Kernel, platform: Platform) -> str:
    return _check(op, kernel, _usual_dtype(platform.info, kernel), platform, SEEDS[:1])


def _check(
    op: Op, kernel: Kernel, dtype: torch.dtype, platform: Platform, seeds: Sequence[int] = SEEDS
) -> str:
    info, error = platform.info, 0.0
    with working(platform, dtype):
        for spec in _taken_examples(info, op, kernel, dtype):
            for seed in SINGLE_ROW_SEEDS if op is SAMPLE and spec.rows == 1 else seeds:
                verdict = verify(platform, op, kernel, spec, info.graphs and kernel.capturable, seed)
                if verdict.failure or verdict.capture_failure:
                    cause = verdict.failure or f"in a graph, {verdict.capture_failure}"
                    raise Failed(f"{cause} ({describe_sizes(spec)}, seed {seed})")
                error = max(error, verdict.error)
    return f"its error is at most {error:.0%} of the tolerance"


def _check_scratch(op: Op, kernel: Kernel, platform: Platform) -> None:
    """Captures a small call, runs the largest that the kernel takes, and replays the small one."""
    info = platform.info
    dtype = _usual_dtype(info, kernel)
    with working(platform, dtype):
        specs = [spec for spec in _taken_examples(info, op, kernel, dtype) if may_be_captured(spec)]
        if not info.graphs:
            raise Unsupported("the device has no graphs")
        if not (specs and kernel.capturable):
            raise Unsupported("cannot be captured")
        small = min(specs, key=lambda spec: math.prod(size or 1 for size in spec if isinstance(size, int)))
        field, trial = size_field(small), Trial(platform, op, kernel, small)
        arguments, _ = trial.run(0, outliers=False)
        with trial.captured(arguments) as replay:
            replay(1, 0)
            size = LARGEST_BUCKET if field == "tokens" else _MOST_SEQUENCES
            while size > getattr(small, field) and not trial.run_at(size):
                size //= 2
            platform.synchronize()
            platform.release_memory()  # What is left to spare is then little enough to fill with marks.
            try:
                replay(2, _MARKS)
            except Disagreement as error:
                raise Failed(f"after a call with {field}={size}, {error} ({describe_sizes(small)})") from None
