"""Intel GPUs. Written from torch's source; it has run only in simulation."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from omnihal.platforms.accelerator import Accelerator
from omnihal.platforms.collectives import usual_backend
from omnihal.platforms.host_memory import host_memory
from omnihal.platforms.interface import Memory, PlatformInfo, Probe
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.kernels.sdpa import SDPA
from omnihal.platforms.registry import Plugin
from omnihal.platforms.triton import triton_kernels


class XpuPlatform(Accelerator):
    device_type = "xpu"

    @classmethod
    def probe(cls) -> Probe:
        if cls.device_type == "xpu" and not torch.version.xpu:  # Over the simulator, any build serves.
            return Probe(False, f"torch {torch.__version__} has no XPU; install an XPU build of torch")
        return super().probe()

    @property
    def info(self) -> PlatformInfo:
        base, card = super().info, self._module.get_device_properties(self.device)
        bfloat16 = getattr(card, "has_bfloat16_conversions", True)
        return replace(
            base,
            versions=(*base.versions, ("driver", card.driver_version)),
            default_dtype=torch.bfloat16 if bfloat16 else torch.float16,
            compiles=not base.simulated,
            collective_backend=usual_backend(self.device_type),
            shares_host_memory=self._is_integrated(),
        )

    def _is_integrated(self) -> bool:
        """Before torch says so itself, such a GPU shows by having no figure for its free memory."""
        card = self._module.get_device_properties(self.device)
        return card.is_integrated_gpu if hasattr(card, "is_integrated_gpu") else self._driver_free() is None

    def _driver_free(self) -> int | None:
        try:
            return int(self._module.mem_get_info(self.device)[0])
        except RuntimeError:
            return None

    def memory(self) -> Memory:
        # Some drivers' figure stays the same whatever is allocated, so the allocator's count bounds it.
        total = self._module.get_device_properties(self.device).total_memory
        bounds = [total - self._module.memory_reserved(self.device), self._driver_free()]
        if self._is_integrated():
            bounds.append(host_memory()[0])
        return Memory(min(bound for bound in bounds if bound is not None), total)

    def kernels(self, op: str) -> Sequence[Kernel]:
        if op in ("project", "causal_conv"):  # oneDNN's products are tuned for these cards, and ours are not.
            return ()
        card = self._module.get_device_properties(self.device)
        matrix_units = getattr(card, "has_subgroup_matrix_multiply_accumulate", False)
        return (SDPA,) if op == "attention" else triton_kernels(op, matrix_units=matrix_units)


PLUGIN = Plugin(XpuPlatform, interface=1, priority=40, stand_in="omnihal.platforms.sim.torch_xpu:install")
