"""The checks of `omnihal check --compile-for`: each op's launcher compiles, and its kernels fit the card."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from omnihal.platforms.conformance.check import Failed, Row, Unsupported, require
from omnihal.platforms.cross_compile.cards import Card
from omnihal.platforms.cross_compile.shapes import HALF, SHAPES
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.platforms.interface import Platform
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.paged_batch import KVCache
from omnihal.platforms.ops.quantised_projection import QuantisedSpec
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.selection import reason_to_decline
from omnihal.platforms.optional_import import BrokenImport, import_optional

_MOST_THREADS = 1024
_TENSOR_MEMORY_COLUMNS = 512
_POOL_BYTES = 4 << 30
_MATRIX_INSTRUCTION = re.compile(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma_|v_wmma_)")
_SCALAR_PRODUCT = re.compile(r"tt\.dot .*-> tensor<[^>]*#blocked")
"""In Triton's GPU dialect, a product that was given no matrix unit's layout."""

_ADVICE = "install it with: pip install 'triton==3.6.*'"
_REMEDY = "Give this card a tile or a variant that suits it in platforms/triton/, or have the kernel decline."


def triton_version() -> str:
    try:
        version = getattr(import_optional("triton"), "__version__", None)
    except BrokenImport as error:
        raise DeviceUnavailable(f"triton {error}") from None
    if version is None or tuple(map(int, version.split(".")[:2])) < (3, 6):
        raise DeviceUnavailable(f"compiling for a card needs triton 3.6 or later; {_ADVICE}")
    return str(version)


def compile_checks(card: Card) -> Iterator[Row]:
    for op, shapes in SHAPES.items():
        for name, spec in shapes.items():
            own = spec._replace(dtype=card.dtype) if spec.dtype == HALF else spec
            yield Row(f"compile/{op}/{name}", partial(_check, card, op, own), _REMEDY)


def _check(card: Card, op: str, spec: Any, platform: Platform) -> None:
    for kernel in compile_op(card, op, spec):
        check_fit(card, kernel, spec.dtype)


def compile_op(card: Card, op: str, spec: Any) -> list[Any]:
    """Triton's compiled kernels, one for each launch of the op on that card."""
    from triton.compiler import CompilationError

    from omnihal.platforms.cross_compile.driver import compiling_for

    if not (kernels := card.kernels(op)):
        raise Unsupported("the card has no units for it")
    (kernel,) = kernels
    if reason := reason_to_decline(kernel, spec, simulated=False):
        raise Unsupported(reason)
    arguments = OPS[op].sample(spec, _UnreadWeights(torch.device("cpu")))
    if isinstance(spec, QuantisedSpec):  # Some of these launchers call torch's products, which must not run.
        arguments = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), arguments)
    with compiling_for(card) as compiled:
        try:
            kernel.run(*(_in_a_real_pool(a) if isinstance(a, KVCache) else a for a in arguments))
        except CompilationError as error:  # Its text starts with source, and the cause is the innermost.
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise Failed(f"it does not compile: {getattr(cause, 'error_message', None) or cause}") from error
    require(compiled, "it launched no kernel; unset TRITON_INTERPRET")
    return compiled


def check_fit(card: Card, kernel: Any, dtype: torch.dtype) -> None:
    """Raises where the card would refuse to launch the kernel, or would run a 16-bit product slowly."""
    needs, chip = kernel.metadata, card.chip
    for resource, used, most in (
        ("bytes of shared memory", needs.shared, chip.shared_bytes),
        ("threads", needs.num_warps * chip.warp_size, _MOST_THREADS),
        ("columns of tensor memory", getattr(needs, "tmem_size", None) or 0, _TENSOR_MEMORY_COLUMNS),
    ):
        require(used <= most, f"{kernel.name} needs {used:,} {resource}, and a program may have {most:,}")
    if dtype != torch.float32 and "tt.dot" in kernel.asm["ttir"]:
        assembly = kernel.asm["amdgcn" if chip.backend == "hip" else "ptx"]
        on_units = _MATRIX_INSTRUCTION.search(assembly) and not _SCALAR_PRODUCT.search(kernel.asm["ttgir"])
        require(on_units, f"{kernel.name} multiplies matrices without the matrix units")


class _UnreadWeights(RandomTensors):
    def weight(self, outputs: int, inputs: int, dtype: torch.dtype, mean: float = 0) -> Tensor:
        return torch.empty(outputs, inputs, dtype=dtype, device="meta")


def _in_a_real_pool(cache: KVCache) -> KVCache:
    """AMD's compiler addresses a tensor of over 2 GiB, such as a KV pool, with other instructions."""
    page = cache.keys[0]
    pool = torch.empty(_POOL_BYTES // page.nbytes, *page.shape, dtype=page.dtype, device="meta")
    return cache._replace(keys=pool, values=pool)
