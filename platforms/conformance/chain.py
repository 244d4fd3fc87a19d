"""A check for each provider and dtype: its kernels back to back in one graph, each fed by the one before.

A kernel that starts before its input is finished passes alone. Here it reads what the last replay left.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omnihal.platforms.conformance.check import Row, Unsupported, require_close, working
from omnihal.platforms.conformance.kernels import candidates, objection
from omnihal.platforms.interface import Platform, PlatformInfo
from omnihal.platforms.kernel import FLOAT_DTYPES, Kernel
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.attention import PAGED_ATTENTION, ROPE_STORE, SELF_ATTENTION, PagedSpec
from omnihal.platforms.ops.convolution import CAUSAL_CONV, ConvSpec
from omnihal.platforms.ops.experts import EXPERTS, ROUTE, Routing
from omnihal.platforms.ops.fp8_projection import FP8_PROJECT
from omnihal.platforms.ops.host_kernel import on_host
from omnihal.platforms.ops.op import Op, Runner, awkward
from omnihal.platforms.ops.packed_attention import PACKED_ATTENTION, PackedSpec
from omnihal.platforms.ops.projection import EMBED, PROJECT, RMS_NORM, SWIGLU, Norm
from omnihal.platforms.ops.quantised_projection import QUANTISED_PROJECT, random_quantised
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.sampling import SAMPLE, SampleSpec
from omnihal.platforms.ops.selection import dtype_name
from omnihal.platforms.ops.table import PAGE_SIZE

_WIDTH, _VOCABULARY = 512, 5000
_CODEBOOK = 2048  # Samplers for few tokens are seldom those for many.
_TOKEN_BUCKETS = (1, 4)  # Kernels for one token are seldom those for several.
_EXPERTS, _CHOSEN, _EXPERT_WIDTH = 4, 2, 64
_FP8_TOKENS = 128  # FP8 matrix units are seldom used for fewer.
_REPLAYS = 3

_REMEDY = (
    "If the kernel's own check passes, it misses a wait: launch it on the current stream, "
    "and read nothing but weights before the kernel ahead of it has finished."
)


def chain_checks(platform: Platform) -> Iterator[Row]:
    providers: dict[str, dict[Op, Kernel]] = {}
    for op in OPS.values():
        for name, kernel in candidates(platform, op).items():
            providers.setdefault(name, {})[op] = kernel
    for name, kernels in providers.items():
        for dtype in FLOAT_DTYPES:
            yield Row(f"chain/{name}/{dtype_name(dtype)}", partial(_check, kernels, dtype), _REMEDY)


class _Layer:
    """Every op, at sizes that let each take the last one's output as it is."""

    def __init__(
        self, dtype: torch.dtype, bucket: int, page_size: int, make: RandomTensors, in_fp8: bool
    ) -> None:
        self._make, self._in_fp8 = make, in_fp8
        self._ids = make.integers((awkward(bucket), 1), _VOCABULARY)
        self._table = make.normal((1, _VOCABULARY, _WIDTH), dtype)
        self._norm = Norm(make.normal((_WIDTH,), dtype, std=0.3, mean=1), 1e-6)
        self._widen, self._out = make.weight(2 * _WIDTH, _WIDTH, dtype), make.weight(_WIDTH, _WIDTH, dtype)
        self._head = make.weight(_VOCABULARY, _WIDTH, dtype)
        paged = PagedSpec(dtype, bucket, 1, 8, 4, 64, page_size, norms=1)
        self._fused, self._apart = (SELF_ATTENTION.sample(paged, make)[1:] for _ in range(2))
        self._packed = PACKED_ATTENTION.sample(PackedSpec(dtype, bucket, 8, 4, 64, page_size, norms=1), make)[
            1:
        ]
        self._draw = SAMPLE.sample(SampleSpec(dtype, bucket, _CODEBOOK), make)[1:]
        conv = ConvSpec(dtype, 1, _WIDTH, 1, _WIDTH, snake=True)
        self._conv = CAUSAL_CONV.sample(conv, make)[1:]
        self._quantised = [
            random_quantised(make, _WIDTH, _WIDTH, name, 128) for name in ("fp8", "int8", "int4")
        ]
        self._router = make.weight(_EXPERTS, _WIDTH, dtype)
        self._chosen = make.integers((awkward(bucket), _CHOSEN), _EXPERTS)
        self._gate_up = make.weight(_EXPERTS * 2 * _EXPERT_WIDTH, _WIDTH, dtype)
        self._down = make.weight(_EXPERTS * _WIDTH, _EXPERT_WIDTH, dtype)

    def change_input(self) -> None:
        self._ids.copy_(self._make.integers(tuple(self._ids.shape), _VOCABULARY))

    def __call__(self, run: Runner) -> None:
        x = run(EMBED, self._table, self._ids)
        qkv = run(PROJECT, x, self._widen, None, self._norm, False, None)
        x = run(PROJECT, run(SELF_ATTENTION, qkv, *self._fused), self._out, None, None, False, x)
        qkv = run(PROJECT, x, self._widen, None, self._norm, False, None)
        x = run(PAGED_ATTENTION, run(ROPE_STORE, qkv, *self._apart), *self._apart[2:])
        x = run(PACKED_ATTENTION, run(PROJECT, x, self._widen, None, self._norm, False, None), *self._packed)
        x = run(SWIGLU, run(PROJECT, x, self._widen, None, self._norm, False, None))
        for weight in self._quantised:
            x = run(QUANTISED_PROJECT, x, weight, None, self._norm, False, x)
        shares = run(ROUTE, run(PROJECT, x, self._router, None, self._norm, False, None), self._chosen, True)
        x = run(EXPERTS, x, self._norm, Routing(self._chosen, shares), self._gate_up, self._down, x)
        if self._in_fp8:
            many = torch.cat([x] * -(-_FP8_TOKENS // len(x)))
            for _ in range(2):
                many = run(FP8_PROJECT, many, self._quantised[0], None, self._norm, False, many)
            x = many[: len(x)]
        x = run(RMS_NORM, run(CAUSAL_CONV, x[None], *self._conv)[0], *self._norm)
        for head in (self._head[:_CODEBOOK], self._head):
            tokens = run(SAMPLE, run(PROJECT, x, head, None, None, False, None), *self._draw)
            x = run(EMBED, self._table, tokens[:, None])


class _Links:
    """Runs one provider's kernels, and the references between them, and keeps each kernel's call."""

    def __init__(self, info: PlatformInfo, kernels: Mapping[Op, Kernel]) -> None:
        self._info, self._kernels = info, kernels
        self.calls: list[tuple[Op, Kernel, tuple[Any, ...], Tensor]] = []

    def __call__(self, op: Op, *arguments: Any) -> Tensor:
        kernel = self._kernels.get(op)
        if kernel is None or objection(self._info, kernel, op.spec(*arguments)):
            return op.definition(self, *arguments) if op.fuses else op.definition(*arguments)
        self.calls.append((op, kernel, arguments, kernel.run(*arguments)))
        return self.calls[-1][-1]

    def compare(self, dtype: torch.dtype) -> None:
        """Each link is judged on the input that it was given, so rounding does not add up."""
        for index, (op, _, arguments, result) in enumerate(self.calls, 1):
            subject = f"{op.name}, kernel {index} of {len(self.calls)}, for {len(result)} rows"
            require_close(result, op.reference(*on_host(arguments)), subject, op.tolerance(dtype))


def _check(offered: Mapping[Op, Kernel], dtype: torch.dtype, platform: Platform) -> None:
    info = platform.info
    with working(platform, dtype):
        kernels, reason = {}, None
        for op, kernel in offered.items():
            reasons = [objection(info, kernel, spec._replace(dtype=dtype)) for spec in op.examples]
            if all(reasons) or (info.graphs and not kernel.capturable):
                reason = reasons[0] or "cannot be captured"
            else:
                kernels[op] = kernel
        if not kernels:
            raise Unsupported(reason)
        page_size = math.lcm(PAGE_SIZE, *(kernel.page_size for kernel in kernels.values()))
        whole_pages = any(kernel.reads_whole_pages(page_size) for kernel in kernels.values())
        make = RandomTensors(platform.device, whole_pages=whole_pages)
        layers = (_Layer(dtype, bucket, page_size, make, FP8_PROJECT in kernels) for bucket in _TOKEN_BUCKETS)
        if not sum(_run(platform, layer, _Links(info, kernels), dtype) for layer in layers):
            raise Unsupported("its kernels decline the chain's sizes")


def _run(platform: Platform, layer: _Layer, links: _Links, dtype: torch.dtype) -> int:
    """How many kernels the chain holds. Where there are no graphs it runs eagerly."""
    layer(links)
    links.compare(dtype)
    if not (links.calls and platform.info.graphs):
        return len(links.calls)
    links.calls.clear()
    with ExitStack() as stack:
        with platform.capture() as graph:
            layer(links)
        stack.callback(graph.release)
        for _ in range(_REPLAYS):
            layer.change_input()
            for _, kernel, arguments, _ in links.calls:
                if kernel.before_replay:
                    kernel.before_replay(*arguments)
            graph.replay()
            links.compare(dtype)
    return len(links.calls)
