"""Triton kernels, for every platform that has Triton. Importing this package does not import Triton."""

import importlib
from collections.abc import Sequence
from functools import partial

from omnihal.platforms.errors import describe
from omnihal.platforms.kernel import Kernel

PROVIDER = "triton"

# Each module has a function named for the op, and may have `<op>_declines`.
_MODULES = {
    "embed": "rowwise",
    "rms_norm": "rowwise",
    "swiglu": "rowwise",
    "project": "projection",
    "rope_store": "rope",
    "paged_attention": "attention",
    "self_attention": "attention",
    "sample": "sampling",
    "causal_conv": "convolution",
}


def triton_kernels(op: str, dependent_launch: bool = False) -> Sequence[Kernel]:
    """The candidates for an op. `dependent_launch` needs an NVIDIA GPU of compute capability 9.0 or later."""
    if op not in _MODULES:
        return ()
    try:
        import triton

        module = importlib.import_module(f"{__name__}.{_MODULES[op]}")
    except Exception as error:  # A build for another torch or driver fails with errors of any type.
        missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        return (
            Kernel.absent(PROVIDER, "not installed" if missing else f"does not import ({describe(error)})"),
        )
    kernel = Kernel(
        PROVIDER,
        partial(getattr(module, op), dependent=dependent_launch and _has_dependent_launch()),
        declines=vars(module).get(f"{op}_declines", Kernel.declines),
        native=True,
        version=triton.__version__,
        follows_length=_MODULES[op] == "attention",
    )
    return (kernel,)


def _has_dependent_launch() -> bool:
    """The launch option came to Triton together with this function."""
    return hasattr(importlib.import_module("triton.language.extra.cuda"), "gdc_wait")
