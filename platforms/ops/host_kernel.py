"""An op's reference, run on the host, for a device that lacks something which the reference uses."""

import functools
from typing import Any

from torch import Tensor

from omnihal.platforms.fallbacks import warn_once
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.ops import OPS


def host_kernel(op: str) -> Kernel:
    """Each call waits for the device and copies every argument, weights included."""
    return Kernel("host", functools.partial(_run, OPS[op].name), capturable=False, fp8_cache=True)


def is_host_kernel(kernel: Kernel) -> bool:
    return isinstance(kernel.run, functools.partial) and kernel.run.func is _run


def _run(name: str, *arguments: Any) -> Tensor:
    warn_once(f"this platform computes {name} on the host")
    op, copies = OPS[name], on_host(arguments)
    result = op.reference(*copies)
    for target, written in zip(op.writes(*arguments), op.writes(*copies), strict=True):
        target.copy_(written)
    return result.to(arguments[0].device)


def on_host(value: Any) -> Any:
    """A copy of an op's nested arguments."""
    if isinstance(value, Tensor):
        return value.to("cpu", copy=True)
    if isinstance(value, tuple):
        items = [on_host(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value
