"""Dependent launch, which starts a kernel while those before it still run.

Every kernel calls `release_next`, may then read weights, and calls `await_previous` before it reads
anything else or writes at all: until then its inputs are unfinished, and the allocator may have given its
output the memory of a tensor that is still being read. Every program waits, even one with no work, because
the next kernel takes this one's end to mean that all earlier ones have ended.
"""

import triton
import triton.language as tl
from torch import Tensor


def launch_options(dependent: bool) -> dict[str, bool]:
    """Keywords for a launch. Only NVIDIA's backend knows `launch_pdl`."""
    return {"DEPENDENT": True, "launch_pdl": True} if dependent else {"DEPENDENT": False}


def dense_rows(x: Tensor) -> Tensor:
    """`x`, or a copy if its last axis has gaps."""
    return x if x.stride(-1) == 1 else x.contiguous()


def power_of_two(count: int) -> int:
    """The smallest that holds `count`."""
    return 1 << (count - 1).bit_length()


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))


@triton.jit
def release_next(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_previous(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(addresses: tl.tensor, BYTES: tl.constexpr) -> None:
    """Asks for `BYTES` at each address in the L2 cache; both are multiples of 16. Only under `DEPENDENT`."""
    size = tl.full(addresses.shape, BYTES, tl.int32)
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; // $0", "=r,l,r", [addresses, size], tl.int32, False, 1
    )


@triton.jit
def settled(x: tl.tensor) -> tl.tensor:
    """Keeps the compiler from putting off float32 arithmetic until after a wait. Only under `DEPENDENT`."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, False, 1)
