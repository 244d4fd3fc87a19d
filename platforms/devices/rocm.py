"""AMD GPUs, which torch calls `cuda`. Written from its source; it has run only in simulation."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from omnihal.platforms.collectives import usual_backend
from omnihal.platforms.devices.cuda import CudaPlatform
from omnihal.platforms.interface import PlatformInfo, Probe
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.kernels.sdpa import SDPA
from omnihal.platforms.registry import Plugin
from omnihal.platforms.triton import triton_kernels

_NO_MATRIX_UNITS = ("gfx8", "gfx900", "gfx902", "gfx906", "gfx909", "gfx90c", "gfx10")
"""Up to Vega and RDNA 2. They also compute bfloat16 by emulation."""


class RocmPlatform(CudaPlatform):
    """Goes by the architecture's name. The capability only looks like NVIDIA's: an MI300 reports (9, 4)."""

    @classmethod
    def probe(cls) -> Probe:
        if cls.device_type != "cuda":  # Over the simulator, any build serves.
            return Probe(True)
        if not torch.version.hip:
            return Probe(False, f"torch {torch.__version__} has no ROCm; install a ROCm build of torch")
        if not torch.cuda.is_available():
            return Probe(False, "no AMD GPU is visible; check the driver, and that you may open /dev/kfd")
        return Probe(True)

    @property
    def _architecture(self) -> str:
        return self._module.get_device_properties(self.device).gcnArchName.partition(":")[0]

    @property
    def _has_matrix_units(self) -> bool:
        return not self._architecture.startswith(_NO_MATRIX_UNITS)

    @property
    def info(self) -> PlatformInfo:
        base = super(CudaPlatform, self).info
        return replace(
            base,
            name="rocm",
            hardware=f"{base.hardware} ({self._architecture})",
            versions=(*base.versions, ("hip", str(torch.version.hip))),
            default_dtype=torch.bfloat16 if self._has_matrix_units else torch.float16,
            compiles=not base.simulated,
            collective_backend=usual_backend(self.device_type),
        )

    def kernels(self, op: str) -> Sequence[Kernel]:
        return (SDPA,) if op == "attention" else triton_kernels(op, matrix_units=self._has_matrix_units)


PLUGIN = Plugin(
    RocmPlatform, interface=1, priority=40, stand_in="omnihal.platforms.sim.torch_cuda:install_rocm"
)
