"""NVIDIA GPUs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from omnihal.platforms.accelerator import Accelerator
from omnihal.platforms.flash_attention import flash_attention_kernels
from omnihal.platforms.interface import PlatformInfo, Probe
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.registry import Plugin
from omnihal.platforms.sdpa import SDPA
from omnihal.platforms.triton import triton_kernels


class CudaPlatform(Accelerator):
    device_type = "cuda"

    @classmethod
    def probe(cls) -> Probe:
        if torch.version.cuda is None:
            return Probe(False, f"torch {torch.__version__} has no CUDA; install a CUDA build of torch")
        return super().probe()

    @property
    def info(self) -> PlatformInfo:
        base = super().info
        bfloat16 = torch.cuda.get_device_capability(self.device) >= (8, 0)
        return replace(
            base,
            versions=(*base.versions, ("cuda", str(torch.version.cuda))),
            dtypes=base.dtypes if bfloat16 else (torch.float32, torch.float16),
            default_dtype=torch.bfloat16 if bfloat16 else torch.float32,
            compiles=True,
            collective_backend="nccl",
        )

    def kernels(self, op: str) -> Sequence[Kernel]:
        dependent_launch = torch.cuda.get_device_capability(self.device) >= (9, 0)
        return (
            *triton_kernels(op, dependent_launch),
            *flash_attention_kernels(op, "cuda"),
            *((SDPA,) if op == "attention" else ()),
        )

    def _recover_from_capture(self) -> None:
        # torch leaves the allocator recording into the pool, and the default generator refusing to draw
        # outside a graph. A capture that succeeds resets the generator.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self.device.index, self._pool)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=self.device)
        graph.capture_end()


PLUGIN = Plugin(CudaPlatform, interface=1, priority=100)
