"""Runs each op on a device and on the CPU. `first_use` starts it in a process of its own.

Kernels and graphs are verified against the device's own references, so the references are what is compared.
"""

import sys
from contextlib import suppress
from typing import Any

import torch

from omnihal.platforms.errors import describe
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.first_use import DIFFERS, DOES_NOT_RUN, MARK
from omnihal.platforms.interface import Platform, WorkerSettings
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.comparison import HOST, Disagreement, compare
from omnihal.platforms.ops.op import Op
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.selection import Selector, dtype_name
from omnihal.platforms.ops.table import OpTable
from omnihal.platforms.ops.verify import cause
from omnihal.platforms.registry import open_platform


def compare_with_the_cpu(platform: Platform) -> None:
    """Raises a `Disagreement` that names the first op that fails."""
    for dtype in dict.fromkeys((torch.float32, platform.info.default_dtype)):
        with platform.configure_worker(0, WorkerSettings(dtype)), platform.execution_mode():
            _compare_copies(platform)
            table = OpTable(Selector(platform, Fallbacks(), graphs=False))
            for op in OPS.values():
                for example in dict.fromkeys((op.examples[0], op.examples[-1])):
                    try:
                        _compare_op(table, op, example._replace(dtype=dtype))
                    except torch.OutOfMemoryError:
                        raise
                    except Exception as error:
                        subject = f"{op.name} in {dtype_name(dtype)}"
                        raise Disagreement(f"{subject} does not match the CPU's: {cause(error)}") from error


def _compare_copies(platform: Platform) -> None:
    sent, returned = (platform.allocate_pinned((64,), torch.int64) for _ in range(2))
    sent.copy_(torch.arange(64) << 33)
    x, stream, copied = sent.to(platform.device) * 0, platform.current_stream(), platform.event()
    stream.copy(x, sent)
    stream.copy(returned, x + 1)
    stream.record(copied)
    copied.synchronize()
    if not torch.equal(returned, sent + 1):
        raise Disagreement("int64 values come back from the device changed")


def _compare_op(table: OpTable, op: Op, spec: Any) -> float:
    def sample(device: torch.device) -> tuple[Any, ...]:
        return op.sample(spec, RandomTensors(device, whole_pages=True))

    device, tolerance = table.selector.platform.device, op.tolerance(spec.dtype)
    expected = op.reference(*sample(HOST))
    with suppress(RuntimeError):  # A port may bring a kernel for what its backend lacks.
        return compare(op.reference(*sample(device)).to(HOST), expected, tolerance)
    return compare(table.run(op, *sample(device)).to(HOST), expected, tolerance)


def main(name: str) -> None:
    try:
        compare_with_the_cpu(open_platform(name))
    except Disagreement as error:
        print(f"\n{MARK}{error}", flush=True)
        sys.exit(DIFFERS)
    except Exception as error:  # The device may be full, or held by another program.
        print(f"\n{MARK}it cannot be compared with the CPU: {describe(error)}", flush=True)
        sys.exit(DOES_NOT_RUN)
