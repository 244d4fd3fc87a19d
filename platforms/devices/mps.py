"""Apple's GPUs. Written from torch's source; it has run only in simulation.

`torch.mps` has no streams or graphs, so copies block and every step runs eagerly.
"""

import platform as host
from collections.abc import Sequence
from dataclasses import replace

import torch

from omnihal.platforms.accelerator import Accelerator
from omnihal.platforms.devices.generic import working_dtypes
from omnihal.platforms.interface import Memory, PlatformInfo, Probe
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.kernels.sdpa import SDPA
from omnihal.platforms.registry import Plugin


class MpsPlatform(Accelerator):
    device_type = "mps"

    @classmethod
    def probe(cls) -> Probe:
        if cls.device_type == "mps" and not torch.backends.mps.is_built():  # The simulator needs no Mac.
            return Probe(False, f"torch {torch.__version__} has no MPS; it needs a Mac with Apple silicon")
        return super().probe()

    @property
    def info(self) -> PlatformInfo:
        base, dtypes = super().info, working_dtypes(self.device)  # bfloat16 came with macOS 14.
        named = not base.simulated and hasattr(torch.backends.mps, "get_name")
        return replace(
            base,
            hardware=torch.backends.mps.get_name() if named else "Apple GPU",
            versions=(*base.versions, ("macOS", host.mac_ver()[0] or "none")),
            dtypes=dtypes,
            default_dtype=next((dtype for dtype in dtypes if dtype.itemsize == 2), torch.float32),
            defaults=("streams", "events", "pinning"),
            shares_host_memory=True,
        )

    def memory(self) -> Memory:
        """Of the part of the RAM that Metal recommends for the GPU. Past it, the system swaps."""
        total = self._module.recommended_max_memory()
        return Memory(max(total - self._module.driver_allocated_memory(), 0), total)

    def kernels(self, op: str) -> Sequence[Kernel]:
        return (SDPA,) if op == "attention" else ()


PLUGIN = Plugin(MpsPlatform, interface=1, priority=40, stand_in="omnihal.platforms.sim.torch_mps:install")
