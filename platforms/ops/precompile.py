"""Compiles kernels side by side, ahead of their comparison with the reference, which takes them in turn."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from omnihal.platforms.host_cores import host_cores
from omnihal.platforms.interface import Platform, WorkerSettings
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.ops.op import Op
from omnihal.platforms.ops.random_tensors import RandomTensors

Uncompiled = dict[tuple[Op, Any], Kernel]
MOST_THREADS = 16


def _attended(qkv: Tensor, norms: object, rope: object, cache: Any, batch: object) -> tuple[int, ...]:
    return len(qkv), qkv.shape[1] - 2 * cache.keys[0, 0].numel()


def _projected(
    x: Tensor, weight: Any, bias: object, norm: object, gated: bool, *_: object
) -> tuple[int, ...]:
    return len(x), weight.shape[0] // (1 + gated)


_RESULT_SHAPES: dict[str, Callable[..., tuple[int, ...]]] = {
    "embed": lambda tables, ids: (len(ids), tables.shape[2]),
    "rms_norm": lambda x, *_: x.shape,
    "swiglu": lambda x: (len(x), x.shape[1] // 2),
    "project": _projected,
    "quantised_project": _projected,
    "fp8_project": _projected,
    "route": lambda logits, ids, renormalise: ids.shape,
    "experts": lambda x, *_: x.shape,
    "rope_store": lambda qkv, norms, rope, cache, batch: (
        len(qkv),
        qkv.shape[1] // cache.keys.shape[3] - 2 * cache.keys.shape[2],
        cache.keys.shape[3],
    ),
    "attention": lambda q, *_: q.shape,
    "paged_attention": lambda q, *_: (len(q), q[0].numel()),
    "self_attention": _attended,
    "packed_attention": _attended,
    "sample": lambda logits, *_: (len(logits),),
    "causal_conv": lambda x, weight, *_: (*x.shape[:2], len(weight)),
}
_RESULT_DTYPES = {"sample": torch.int64, "route": torch.float32}


def blank_result(op: Op, arguments: tuple[Any, ...]) -> Tensor:
    """Zeros, in the shape and dtype of the call's result."""
    like = arguments[0]
    dtype = _RESULT_DTYPES.get(op.name, like.dtype)
    return torch.zeros(_RESULT_SHAPES[op.name](*arguments), dtype=dtype, device=like.device)


def compile_side_by_side(platform: Platform, uncompiled: Uncompiled) -> None:
    """Runs each kernel once on a sample. A compiler spends most of its time outside Python's lock."""
    # Specs that differ only in their tokens often share compiled code, so one thread takes them in turn.
    groups: dict[object, list[tuple[Op, Any]]] = defaultdict(list)
    for op, spec in uncompiled:
        groups[op, spec._replace(tokens=0) if "tokens" in spec._fields else spec].append((op, spec))

    def run(group: list[tuple[Op, Any]]) -> None:
        make = RandomTensors(platform.device)
        with platform.configure_worker(0, WorkerSettings(group[0][1].dtype)), platform.execution_mode():
            for op, spec in group:
                with suppress(Exception):  # The comparison meets it again, and reports it.
                    uncompiled[op, spec].run(*op.sample(spec, make))

    if groups:
        with ThreadPoolExecutor(min(host_cores(), MOST_THREADS), "omnihal compiler") as threads:
            list(threads.map(run, sorted(groups.values(), key=len, reverse=True)))
        platform.synchronize()
        platform.release_memory()
