"""Triton kernels, for every platform that has Triton. Importing this package does not import Triton."""

from collections.abc import Sequence
from functools import partial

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
        if (triton := import_optional("triton")) is None:
            return (Kernel.absent(PROVIDER, "not installed"),)
        module = import_optional(f"{__name__}.{_MODULES[op]}")
        dependent = dependent_launch and _has_dependent_launch()
    except BrokenImport as error:
        warn_once(f"running without {PROVIDER}: {error}")
        return (Kernel.absent(PROVIDER, str(error)),)
    kernel = Kernel(
        PROVIDER,
        partial(getattr(module, op), dependent=dependent),
        declines=vars(module).get(f"{op}_declines", Kernel.declines),
        native=True,
        version=triton.__version__,
        follows_length=_MODULES[op] == "attention",
    )
    return (kernel,)


def _has_dependent_launch() -> bool:
    """The launch option came to Triton together with this function."""
    return hasattr(import_optional("triton.language.extra.cuda"), "gdc_wait")
