"""A row for each candidate kernel and dtype: against the reference, eagerly and replayed, with no cache."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from omnihal.platforms.conformance.row import Failed, Row, Unsupported, working
from omnihal.platforms.interface import Platform, PlatformInfo
from omnihal.platforms.kernel import FLOAT_DTYPES, Kernel
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.attention import (
    PAGED_ATTENTION,
    SELF_ATTENTION,
    PagedSpec,
    fused_sample,
    paged_sample,
)
from omnihal.platforms.ops.op import Op, describe_sizes
from omnihal.platforms.ops.sampling import SAMPLE
from omnihal.platforms.ops.selection import dtype_name, reason_to_decline
from omnihal.platforms.ops.verify import verify

SEEDS = (0, 2)
SINGLE_DRAW_SEEDS = (0, 1, 2, 5, 7, 19)
"""A sample of one row has one kind of sampling settings. These seeds give every kind."""

_LONG_CONTEXT = 9000
_DECODE = PagedSpec(torch.float32, 1, 1, 32, 8, 128)
_WHOLE = _DECODE._replace(sequences=2, rows=256, causal=False, whole=True)
_PREFILL = PagedSpec(torch.float32, 1, 1024, 9, 3, 48)
# Attention kernels split long contexts, and take larger tiles for many rows. The ops' examples show neither.
_LONG = {
    PAGED_ATTENTION: replace(
        PAGED_ATTENTION,
        sample=partial(paged_sample, context=_LONG_CONTEXT),
        examples=(_DECODE._replace(sequences=4), _PREFILL),
    ),
    SELF_ATTENTION: replace(
        SELF_ATTENTION,
        sample=partial(fused_sample, context=_LONG_CONTEXT),
        examples=(_DECODE._replace(norms=1), _WHOLE._replace(norms=2, slices=(64, 32, 32))),
    ),
}

_REMEDY = (
    "Fix the kernel, or have it decline these sizes (Kernel.declines) or this dtype (Kernel.dtypes). "
    "If only the graph fails, look for a read to the host or a length baked into the launch."
)


def candidates(platform: Platform, op: Op) -> dict[str, Kernel]:
    """By a name that suits a row's. Empty where `kernels` is broken, which its own row reports."""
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


def kernel_rows(platform: Platform) -> Iterator[Row]:
    for op in OPS.values():
        for name, kernel in candidates(platform, op).items():
            for dtype in FLOAT_DTYPES:
                check = partial(_check, op, kernel, dtype)
                yield Row(f"kernel/{op.name}/{name}/{dtype_name(dtype)}", check, _REMEDY)
            if op in _LONG:
                yield Row(f"kernel/{op.name}/{name}/long", partial(_check_long, op, kernel), _REMEDY)


def _check_long(op: Op, kernel: Kernel, platform: Platform) -> None:
    _check(_LONG[op], kernel, platform.info.default_dtype, platform, SEEDS[:1])


def _check(
    op: Op, kernel: Kernel, dtype: torch.dtype, platform: Platform, seeds: Sequence[int] = SEEDS
) -> None:
    info = platform.info
    with working(platform, dtype):
        specs = [_paged_for(kernel, example._replace(dtype=dtype)) for example in op.examples]
        reasons = [objection(info, kernel, spec) for spec in specs]
        if all(reasons):
            raise Unsupported(reasons[0])
        for spec in (spec for spec, reason in zip(specs, reasons, strict=True) if not reason):
            for seed in SINGLE_DRAW_SEEDS if op is SAMPLE and spec.rows == 1 else seeds:
                verdict = verify(platform, op, kernel, spec, info.graphs and kernel.capturable, seed)
                if verdict.failure or verdict.capture_failure:
                    cause = verdict.failure or f"in a graph, {verdict.capture_failure}"
                    raise Failed(f"{cause} ({describe_sizes(spec)}, seed {seed})")
