"""Triton kernels, for every platform that has Triton. Importing this package does not import Triton."""

from collections.abc import Sequence
from functools import partial

import torch

from omnihal.platforms.fallbacks import warn_once
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.optional_import import BrokenImport, import_optional

__all__ = ["triton_kernels"]

PROVIDER = "triton"

# Each module has a function named for the op, and may have `<op>_declines`.
_MODULES = {
    "embed": "rowwise",
    "rms_norm": "rowwise",
    "swiglu": "rowwise",
    "project": "projection",
    "route": "routing",
    "experts": "experts",
    "quantised_project": "quantised_projection",
    "fp8_project": "scaled_fp8",
    "rope_store": "rope",
    "paged_attention": "attention",
    "self_attention": "attention",
    "packed_attention": "attention",
    "sample": "sampling",
    "causal_conv": "convolution",
}


def triton_kernels(op: str, dependent_launch: bool = False, *, matrix_units: bool = True) -> Sequence[Kernel]:
    """The candidates for an op. `dependent_launch` needs an NVIDIA GPU of compute capability 9.0 or later.

    Turn `matrix_units` off where `tl.dot` does not use them. Attention and the products of several tokens
    are then left to torch, and so to the vendor's libraries.
    """
    return () if op == "fp8_project" else _kernels(op, dependent_launch, matrix_units)


def _kernels(
    op: str, dependent_launch: bool, matrix_units: bool, block_scales: bool = False
) -> Sequence[Kernel]:
    if op not in _MODULES:
        return ()
    if _MODULES[op] == "attention" and not matrix_units:
        return (Kernel.absent(PROVIDER, "uses no matrix units on this card"),)
    try:
        if (triton := import_optional("triton")) is None:
            return (Kernel.absent(PROVIDER, "not installed"),)
        module = import_optional(f"{__name__}.{_MODULES[op]}")
        dependent = dependent_launch and _has_dependent_launch()
    except BrokenImport as error:
        warn_once(f"running without {PROVIDER}: {error}")
        return (Kernel.absent(PROVIDER, str(error)),)
    run = partial(getattr(module, op), dependent=dependent)
    declines = vars(module).get(f"{op}_declines", Kernel.declines)
    if op in ("causal_conv", "quantised_project"):
        run = partial(run, matrix_units=matrix_units)
    if op in ("project", "experts"):
        declines = partial(declines, matrix_units=matrix_units)
    if op == "fp8_project":
        declines = partial(declines, block_scales=block_scales)
    kernel = Kernel(
        PROVIDER,
        run,
        declines=declines,
        native=True,
        jit=True,
        version=triton.__version__,
        follows_length=_MODULES[op] == "attention",
        fp8_cache=True,
    )
    return (kernel,)


def nvidia_triton_kernels(op: str, capability: tuple[int, int]) -> Sequence[Kernel]:
    """Triton compiles `tl.dot` for the tensor cores only from Ampere on. FP8 products start with Ada."""
    newer_torch = torch.__version__ >= "2.9"
    if op == "fp8_project" and not (capability in ((8, 9), (9, 0)) or (capability > (9, 0) and newer_torch)):
        return ()
    cuda = tuple(map(int, (torch.version.cuda or "12.9").split(".")))  # A CPU build can only compile.
    block_scales = capability == (9, 0) and newer_torch and cuda >= (12, 9)
    return _kernels(op, capability >= (9, 0), capability >= (8, 0), block_scales)


def _has_dependent_launch() -> bool:
    """The launch option came to Triton together with this function."""
    return hasattr(import_optional("triton.language.extra.cuda"), "gdc_wait")
