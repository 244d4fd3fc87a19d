"""The cards that the Triton kernels can be compiled for."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from omnihal.platforms.errors import DeviceUnavailable
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.triton import nvidia_triton_kernels, triton_kernels
from omnihal.platforms.triton.chip import Chip


@dataclass(frozen=True)
class Card:
    name: str
    hardware: str
    chip: Chip
    dtype: torch.dtype = torch.bfloat16
    """The 16-bit dtype that it runs."""

    def kernels(self, op: str) -> Sequence[Kernel]:
        """The Triton kernels that the card's platform offers."""
        if isinstance(self.chip.architecture, int):
            return nvidia_triton_kernels(op, divmod(self.chip.architecture, 10))
        return triton_kernels(op)


def _nvidia(architecture: int, hardware: str, shared_kib: int) -> Card:
    dtype = torch.bfloat16 if architecture >= 80 else torch.float16
    return Card(f"sm_{architecture}", hardware, Chip("cuda", 32, shared_kib << 10, architecture), dtype)


def _amd(architecture: str, hardware: str, warp_size: int) -> Card:
    return Card(architecture, hardware, Chip("hip", warp_size, 64 << 10, architecture))


CARDS = {
    card.name: card
    for card in (
        _nvidia(70, "V100", 96),
        _nvidia(75, "T4, RTX 20", 64),
        _nvidia(80, "A100", 163),
        _nvidia(86, "A10, RTX 30", 99),
        _nvidia(89, "L4, L40S, RTX 40", 99),
        _nvidia(90, "H100, H200", 227),
        _nvidia(100, "B200", 227),
        _nvidia(120, "RTX 50", 99),
        _amd("gfx90a", "MI210, MI250", 64),
        _amd("gfx942", "MI300, MI325", 64),
        _amd("gfx1100", "RX 7900, W7900", 32),
    )
}


def find_card(name: str) -> Card:
    """Also takes `SM90` for `sm_90`."""
    for card in CARDS.values():
        if card.name.replace("_", "") == name.strip().lower().replace("_", ""):
            return card
    known = ", ".join(f"{card.name} ({card.hardware})" for card in CARDS.values())
    raise DeviceUnavailable(f"cannot compile for {name!r}; choose from: {known}")
