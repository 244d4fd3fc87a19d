"""torch_musa's fused ops, which its patched torch reaches through `torch.nn.functional`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.platforms.kernel import Kernel
from omnihal.platforms.kernels.sdpa import SDPA
from omnihal.platforms.ops.attention import AttentionSpec

PROVIDER = "torch_musa"


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def swiglu(x: Tensor) -> Tensor:
    return F.swish_glu(x)  # type: ignore[attr-defined]


def _flash_declines(spec: AttentionSpec) -> str | None:
    # For other sizes torch_musa warns and runs its math kernel, which is no better than the reference.
    return None if spec.head_dim <= 128 or spec.head_dim == 160 else "takes head sizes up to 128, or 160"


_FLASH = replace(
    SDPA, provider=f"{PROVIDER} flash", dtypes=(torch.bfloat16, torch.float16), declines=_flash_declines
)


def torch_musa_kernels(op: str, flash: bool) -> Sequence[Kernel]:
    """Selection tries each dtype apart, so a build that refuses float32 loses the kernel for that alone."""
    if op == "rms_norm":
        return (Kernel(PROVIDER, rms_norm),)
    if op == "swiglu":
        patched = hasattr(F, "swish_glu")
        return (Kernel(PROVIDER, swiglu) if patched else Kernel.absent(PROVIDER, "torch has no swish_glu"),)
    if op == "attention":
        return (_FLASH if flash else Kernel.absent(_FLASH.provider, "needs architecture 2.2 or later"),)
    return ()
