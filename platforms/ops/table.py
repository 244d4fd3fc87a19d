"""The table of ops that a model's layers compute through."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from omnihal.platforms.kernel import Kernel
from omnihal.platforms.ops.attention import PAGED_ATTENTION, SELF_ATTENTION, PagedSpec
from omnihal.platforms.ops.convolution import CAUSAL_CONV, History, Snake
from omnihal.platforms.ops.op import Op
from omnihal.platforms.ops.paged_batch import HeadNorms, KVCache, PagedBatch, Rope
from omnihal.platforms.ops.projection import EMBED, PROJECT, RMS_NORM, Norm
from omnihal.platforms.ops.sampling import SAMPLE, Draw, Penalty
from omnihal.platforms.ops.selection import Selector

PAGE_SIZE = 16


class OpTable:
    """Each call runs the kernel chosen for its spec. The ops' definitions give shapes and meanings."""

    def __init__(self, selector: Selector) -> None:
        self.selector = selector
        self._preludes: list[Callable[[], None]] | None = None

    def run(self, op: Op, *arguments: Any) -> Tensor:
        kernel = None
        if self.selector.candidates(op):
            kernel = self.selector.choose(op, op.spec(*arguments)).kernel
        if kernel is None:
            return op.definition(self.run, *arguments) if op.fuses else op.definition(*arguments)
        if kernel.before_replay and self._preludes is not None:
            self._preludes.append(functools.partial(kernel.before_replay, *arguments))
        return kernel.run(*arguments)

    @contextmanager
    def collecting_preludes(self) -> Iterator[list[Callable[[], None]]]:
        """Gathers the calls that the kernels run inside want before each replay."""
        self._preludes = []
        try:
            yield self._preludes
        finally:
            self._preludes = None

    def page_size(self, spec: PagedSpec) -> int:
        """The page size that the best working attention kernel takes."""
        for op in (SELF_ATTENTION, PAGED_ATTENTION):
            for kernel in self.selector.candidates(op):
                size = math.lcm(PAGE_SIZE, kernel.page_size)
                if self._attention_kernel(spec._replace(page_size=size)) is kernel:
                    return size
        return PAGE_SIZE

    def follows_length(self, spec: PagedSpec) -> bool:
        """Whether attention for this spec costs the same under a wider page table."""
        kernel = self._attention_kernel(spec)
        return kernel is not None and kernel.follows_length

    def _attention_kernel(self, spec: PagedSpec) -> Kernel | None:
        fused = self.selector.choose(SELF_ATTENTION, spec).kernel
        return fused or self.selector.choose(PAGED_ATTENTION, spec._replace(norms=0, slices=())).kernel

    def embed(self, tables: Tensor, ids: Tensor) -> Tensor:
        return self.run(EMBED, tables, ids)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self.run(RMS_NORM, x, *norm)

    def project(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        return self.run(PROJECT, x, weight, bias, norm, gated, residual)

    def self_attention(
        self, qkv: Tensor, norms: HeadNorms | None, rope: Rope, cache: KVCache, batch: PagedBatch
    ) -> Tensor:
        return self.run(SELF_ATTENTION, qkv, norms, rope, cache, batch)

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
