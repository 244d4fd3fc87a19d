"""NVIDIA GPUs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from omnihal.platforms.accelerator import Accelerator
from omnihal.platforms.collectives import usual_backend
from omnihal.platforms.failed_capture import undo_failed_capture
from omnihal.platforms.interface import PlatformInfo, Probe
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.kernels.flash_attention import flash_attention_kernels
from omnihal.platforms.kernels.sdpa import SDPA
from omnihal.platforms.kernels.torch_attention import torch_attention_kernels
from omnihal.platforms.registry import Plugin
from omnihal.platforms.triton import nvidia_triton_kernels


class CudaPlatform(Accelerator):
    device_type = "cuda"

    @classmethod
    def probe(cls) -> Probe:
        if cls.device_type == "cuda" and torch.version.hip:  # Over the simulator, any build serves.
            return Probe(False, f"torch {torch.__version__} is built for AMD's ROCm; use --device rocm")
        if cls.device_type == "cuda" and torch.version.cuda is None:
            return Probe(False, f"torch {torch.__version__} has no CUDA; install a CUDA build of torch")
        return super().probe()

    @property
    def info(self) -> PlatformInfo:
        base = super().info
        capability = self._module.get_device_capability(self.device)
        bfloat16 = capability >= (8, 0)
        without_bfloat16 = torch.float16 if capability >= (7, 0) else torch.float32  # Tensor cores.
        return replace(
            base,
            versions=(*base.versions, ("cuda", str(torch.version.cuda))),
            dtypes=base.dtypes if bfloat16 else (torch.float32, torch.float16),
            default_dtype=torch.bfloat16 if bfloat16 else without_bfloat16,
            compiles=not base.simulated,
            accumulates=True,
            collective_backend=usual_backend(self.device_type),
        )

    def kernels(self, op: str) -> Sequence[Kernel]:
        capability = self._module.get_device_capability(self.device)
        return (
            *nvidia_triton_kernels(op, capability),
            *flash_attention_kernels(op, "cuda"),
            *torch_attention_kernels(op, capability),
            *((SDPA,) if op == "attention" else ()),
        )

    def _empty_pinned_cache(self) -> None:
        if empty := getattr(torch._C, "_host_emptyCache", None):  # Only builds for a GPU have it.
            empty()

    def _recover_from_capture(self, recording: Any) -> None:
        super()._recover_from_capture(recording)
        bindings = getattr(self._module, "_bindings", torch._C)  # A stand-in brings its own.
        undo_failed_capture(recording, self._pool, self.device, bindings, "_cuda_")


PLUGIN = Plugin(
    CudaPlatform, interface=1, priority=100, stand_in="omnihal.platforms.sim.torch_cuda:install", proven=True
)
