"""The `sim` platform. It lives outside `sim/` so that listing it imports none of the simulator."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from omnihal.platforms import simulation
from omnihal.platforms.accelerator import Accelerator
from omnihal.platforms.interface import PlatformInfo, Probe
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.kernels.sdpa import SDPA
from omnihal.platforms.registry import Plugin


class SimPlatform(Accelerator):
    device_type = "sim"

    @classmethod
    def probe(cls) -> Probe:
        reason = simulation.obstacle(cls.device_type)
        return Probe(reason is None, reason or "")

    @property
    def info(self) -> PlatformInfo:
        base = super().info
        bfloat16 = self._module.is_bf16_supported(including_emulation=False)
        return replace(base, dtypes=base.dtypes if bfloat16 else (torch.float32, torch.float16))

    def kernels(self, op: str) -> Sequence[Kernel]:
        return (SDPA,) if op == "attention" else ()


PLUGIN = Plugin(SimPlatform, interface=1, priority=None)
