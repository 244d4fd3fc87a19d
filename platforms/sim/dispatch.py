"""Gives torch's dispatcher a kernel for every op on the device."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from omnihal.platforms.sim import memory_ops, private
from omnihal.platforms.sim.collectives import collective
from omnihal.platforms.sim.host_op import HostOp

_KEY = "PrivateUse1"

# These have CPU kernels that change only sizes, strides and storages.
_METADATA = {
    "as_strided",
    "as_strided_",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_",
    "is_set_to",
}
# Composites that run as one op. A vendor has a kernel for these, or the parts would be slow or refused.
_WHOLE = {
    "convolution",
    "rms_norm",
    "scaled_dot_product_attention",
    "stft",
    "isclose",
    "embedding",
    "clone",
    "masked_fill",
    "sort",
    "arange",
    "scalar_tensor",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
}

_libraries: list[torch.library.Library] = []  # A library takes its kernels with it when it is collected.
_host_op = functools.cache(HostOp)


def _host_kernel(name: str) -> Callable[..., Any]:
    """Most ops are never called, so each is looked up at its first call."""
    host_op = None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal host_op
        if host_op is None:
            host_op = HostOp(private.find_op("aten", name)).__call__
        return host_op(*args, **kwargs)

    return kernel


def _aten_kernel(name: str) -> Callable[..., Any] | None:
    """None leaves the op to torch, which builds it from others."""
    base = name.partition(".")[0]
    if name in memory_ops.KERNELS:
        return memory_ops.KERNELS[name]
    if base in _WHOLE:
        return _host_kernel(name)
    if not private.has_kernel("aten", name, "CPU") or private.has_kernel(
        "aten", name, "CompositeImplicitAutograd"
    ):
        return None
    return private.cpu_kernel(private.find_op("aten", name)) if base in _METADATA else _host_kernel(name)


def _custom_op(op: Any, *args: Any, **kwargs: Any) -> Any:
    return _host_op(op)(*args, **kwargs)


def register_kernels() -> None:
    aten, c10d, every = (torch.library.Library(namespace, "IMPL") for namespace in ("aten", "c10d", "_"))
    _libraries.extend((aten, c10d, every))
    for name in private.registered_ops("aten"):
        if kernel := _aten_kernel(name):
            aten.impl(name, kernel, _KEY)
    every.fallback(_custom_op, _KEY)
    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in private.registered_ops("c10d"):
            if private.has_kernel("c10d", name, _KEY):
                kernel = functools.partial(collective, private.find_op("c10d", name))
                c10d.impl(name, kernel, _KEY, allow_override=True)
