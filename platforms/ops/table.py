"""The table of ops that a model's layers compute through."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from omnihal.platforms.kernel import Kernel
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.attention import ATTENTION, PAGED_ATTENTION, SELF_ATTENTION, PagedSpec
from omnihal.platforms.ops.convolution import CAUSAL_CONV, History, Snake
from omnihal.platforms.ops.experts import EXPERTS, ROUTE, Routing
from omnihal.platforms.ops.fp8_projection import FP8_PROJECT
from omnihal.platforms.ops.op import Op
from omnihal.platforms.ops.packed_attention import PACKED_ATTENTION, PackedSpec
from omnihal.platforms.ops.paged_batch import HeadNorms, KVCache, PackedBatch, PagedBatch, Rope
from omnihal.platforms.ops.precompile import Uncompiled, blank_result, compile_side_by_side
from omnihal.platforms.ops.projection import EMBED, PROJECT, RMS_NORM, Norm
from omnihal.platforms.ops.quantised_projection import QUANTISED_PROJECT
from omnihal.platforms.ops.quantised_weight import Weight
from omnihal.platforms.ops.sampling import SAMPLE, Draw, Penalty
from omnihal.platforms.ops.selection import Selector

PAGE_SIZE = 16


class OpTable:
    """Each call runs the kernel chosen for its spec. The ops' definitions give shapes and meanings."""

    def __init__(self, selector: Selector) -> None:
        self.selector = selector
        self._preludes: list[Callable[[], None]] | None = None
        self._uncompiled: Uncompiled | None = None
        self._routes: list[Tensor] | None = None
        self._for_graph = False
        self._accumulates = selector.platform.info.accumulates

    def run(self, op: Op, *arguments: Any) -> Tensor:
        kernel = None
        if self.selector.candidates(op):
            spec = op.spec(*arguments)
            kernel = self._kernel(op, spec, eager=not self._for_graph)
            if self._uncompiled and (op, spec) in self._uncompiled:
                return blank_result(op, arguments)
        if kernel is None:
            return op.definition(self.run, *arguments) if op.fuses else op.definition(*arguments)
        if kernel.before_replay and self._preludes is not None:
            self._preludes.append(functools.partial(kernel.before_replay, *arguments))
        return kernel.run(*arguments)

    @contextmanager
    def for_graph(self) -> Iterator[None]:
        """Inside, ops run only kernels that can be captured."""
        self._for_graph = True
        try:
            yield
        finally:
            self._for_graph = False

    @contextmanager
    def collecting_preludes(self) -> Iterator[list[Callable[[], None]]]:
        """Gathers the calls that the kernels run inside want before each replay."""
        self._preludes = []
        try:
            yield self._preludes
        finally:
            self._preludes = None

    @contextmanager
    def collecting_routes(self) -> Iterator[list[Tensor]]:
        """Gathers what `note_routes` is given inside. That takes no device work."""
        self._routes = []
        try:
            yield self._routes
        finally:
            self._routes = None

    def note_routes(self, ids: Tensor) -> None:
        """A layer's chosen experts, [tokens, chosen], for the requests that ask to see them."""
        if self._routes is not None:
            self._routes.append(ids)

    @property
    def is_rehearsing(self) -> bool:
        return self._uncompiled is not None

    @contextmanager
    def compiling_together(self) -> Iterator[Uncompiled | None]:
        """Inside, an op whose kernel has yet to be compiled is noted and gives zeros. Leaving compiles them
        all side by side, and the work must then be run again. None where no kernel compiles."""
        if not any(kernel.jit for op in OPS.values() for kernel in self.selector.candidates(op)):
            yield None
            return
        uncompiled: Uncompiled = {}
        self._uncompiled = uncompiled
        try:
            yield uncompiled
        finally:
            self._uncompiled = None
        compile_side_by_side(self.selector.platform, uncompiled)

    def packs(self, spec: PackedSpec) -> bool:
        """Whether packed attention has a kernel, without which it cannot be captured."""
        return self._kernel(PACKED_ATTENTION, spec) is not None

    def page_size(self, spec: PagedSpec) -> int:
        """The page size that the best working attention kernel takes."""
        kernels = [*self.selector.candidates(SELF_ATTENTION), *self.selector.candidates(PAGED_ATTENTION)]
        for rank, kernel in enumerate(kernels, 1):
            size = math.lcm(PAGE_SIZE, kernel.page_size)
            if self._attention_kernel(spec._replace(page_size=size)) in kernels[:rank]:
                return size
        return PAGE_SIZE

    def follows_length(self, spec: PagedSpec) -> bool:
        """Whether attention for this spec costs the same under a wider page table."""
        kernels = [self._attention_kernel(spec, eager) for eager in (False, True)]
        return all(kernel is not None and kernel.follows_length for kernel in kernels)

    def reads_whole_pages(self, page_size: int) -> bool:
        """Whether a kernel may read a page's values past a sequence's length, so that they must be finite."""
        kernels = (*self.selector.candidates(SELF_ATTENTION), *self.selector.candidates(PAGED_ATTENTION))
        return any(kernel.reads_whole_pages(page_size) for kernel in kernels)

    def _attention_kernel(self, spec: PagedSpec, eager: bool = False) -> Kernel | None:
        fused = self._kernel(SELF_ATTENTION, spec, eager)
        return fused or self._kernel(PAGED_ATTENTION, spec._replace(norms=0, slices=()), eager)

    def _kernel(self, op: Op, spec: Any, eager: bool = False) -> Kernel | None:
        """A rehearsal supposes that a kernel which has yet to be compiled will work."""
        if self._uncompiled is not None:
            if (op, spec) in self._uncompiled:
                return self._uncompiled[op, spec]
            if first := self.selector.uncompiled(op, spec):
                return self._uncompiled.setdefault((op, spec), first)
        choice = self.selector.choose(op, spec)
        return choice.eager_only if eager and choice.eager_only else choice.kernel

    def embed(self, tables: Tensor, ids: Tensor) -> Tensor:
        return self.run(EMBED, tables, ids)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self.run(RMS_NORM, x, *norm)

    def project(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        rest = bias, norm, gated, residual
        if isinstance(weight, Tensor):
            return self.run(PROJECT, x, weight, *rest)
        in_fp8 = weight.layout == "fp8" and x.dtype != torch.float32
        in_fp8 = in_fp8 and self._has_kernel(FP8_PROJECT, x, weight, *rest)
        return self.run(FP8_PROJECT if in_fp8 else QUANTISED_PROJECT, x, weight, *rest)

    def _has_kernel(self, op: Op, *arguments: Any) -> bool:
        if not self.selector.candidates(op):
            return False
        return self._kernel(op, op.spec(*arguments), eager=not self._for_graph) is not None

    def add_projection(self, total: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        """As `project` with `total` as its residual, which it may overwrite."""
        if not isinstance(weight, Tensor):
            return self.project(x, weight, bias, residual=total)
        arguments = x, weight, bias, None, False, total
        in_place = self._accumulates and bias is None and self.selector.candidates(PROJECT)
        if in_place and not self._has_kernel(PROJECT, *arguments):
            return total.addmm_(x, weight.T)
        return self.run(PROJECT, *arguments)

    def route(self, logits: Tensor, chosen: int, renormalise: bool) -> Routing:
        ids = torch.empty(len(logits), chosen, dtype=torch.int64, device=logits.device)
        return Routing(ids, self.run(ROUTE, logits, ids, renormalise))

    def experts(
        self, x: Tensor, norm: Norm, routing: Routing, gate_up: Weight, down: Weight, residual: Tensor | None
    ) -> Tensor:
        return self.run(EXPERTS, x, norm, routing, gate_up, down, residual)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.run(ATTENTION, q, k, v, mask)

    def paged_attention(self, q: Tensor, cache: KVCache, batch: PagedBatch) -> Tensor:
        return self.run(PAGED_ATTENTION, q, cache, batch)

    def self_attention(
        self,
        qkv: Tensor,
        norms: HeadNorms | None,
        rope: Rope,
        cache: KVCache,
        batch: PagedBatch | PackedBatch,
    ) -> Tensor:
        op = PACKED_ATTENTION if isinstance(batch, PackedBatch) else SELF_ATTENTION
        return self.run(op, qkv, norms, rope, cache, batch)

    def sample(
        self,
        logits: Tensor,
        draw: Draw,
        codebook: int = 0,
        penalty: Penalty | None = None,
        allowed: Tensor | None = None,
    ) -> Tensor:
        return self.run(SAMPLE, logits, draw, codebook, penalty, allowed)

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        *,
        dilation: int = 1,
        history: History | None = None,
        snake: Snake | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return self.run(CAUSAL_CONV, x, weight, bias, dilation, history, snake, residual)
