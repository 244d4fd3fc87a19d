"""Compiles the model checks' kernels in all children at once, where one child would take minutes.

A warm-up only fills the compilers' caches on disk. Its outcome is not reported, because the model's check
meets any failure again.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch

from omnihal.conformance.models import SUBJECTS, Subject, model_dtypes
from omnihal.conformance.reference import built_in_job, serve
from omnihal.platforms import Kernel, Platform
from omnihal.platforms.conformance import Row
from omnihal.platforms.conformance.check import working
from omnihal.platforms.conformance.kernels import candidates
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.op import Op
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.engine.engine import open_engine

SHARES = 8
_BUCKETS = ("tokens", "rows", "sequences")


def warm_ups(platform: Platform) -> Iterator[Row]:
    """Each is named `model/KIND/DTYPE/SHARE`, and compiles a share of those checks' kernels."""
    info = platform.info
    native = any(kernel.native for op in OPS.values() for kernel in candidates(platform, op).values())
    if info.simulated or "streams" in info.defaults or not native:
        return
    for kind in SUBJECTS:
        for dtype in model_dtypes(platform):
            for share in range(SHARES):
                yield Row(f"model/{kind}/{dtype}/{share}", partial(warm_up, kind, dtype, share), "")


def warm_up(kind: str, dtype_name: str, share: int, platform: Platform) -> None:
    dtype = getattr(torch, dtype_name)
    with working(platform, dtype):
        ops = OpTable(Selector(platform, Fallbacks()))
        for layer in _layers(SUBJECTS[kind])[share::SHARES]:
            for op, spec in layer:
                ops.run(op, *op.sample(spec._replace(dtype=dtype), RandomTensors(platform.device)))


class _Listener(Platform):
    """The CPU, noting the specs that a model asks for. It takes each op whole, so the parts stay unnoted."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: dict[object, list[tuple[Op, Any]]] = {}

    def kernels(self, op: str) -> Sequence[Kernel]:
        return (Kernel("listener", OPS[op].reference, declines=partial(self._note, OPS[op])),)

    def _note(self, op: Op, spec: Any) -> None:
        sizes = tuple(value for name, value in spec._asdict().items() if name not in _BUCKETS)
        self.layers.setdefault((op, sizes), []).append((op, spec))


@cache
def _layers(subject: Subject) -> list[list[tuple[Op, Any]]]:
    """Specs that differ only in their buckets stay together, since they often share compiled code."""
    listener = _Listener()
    for batch in ([subject.sampled], [subject.greedy, subject.sampled, subject.short]):
        # An engine that has met a prompt would take it from its prefix cache, in smaller steps.
        with open_engine(listener, built_in_job(subject.model, "float32")) as engine:
            serve(engine, [*map(subject.request, batch)])
    return list(listener.layers.values())
