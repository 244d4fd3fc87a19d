"""Signs that a machine has an accelerator, which need no working backend for it."""

from contextlib import suppress
from glob import glob
from importlib.util import find_spec

import torch

from omnihal.platforms import simulation
from omnihal.platforms.interface import Platform

_DRIVER_FILES = {
    "cuda": ("/dev/nvidia[0-9]*",),
    "rocm": ("/dev/kfd",),
    "musa": ("/dev/mtgpu.*",),
    # Bus 0 has the integrated graphics, and most of those that i915 drives are too old for torch.
    "xpu": (
        "/sys/bus/pci/drivers/xe/0000:*",
        "/sys/bus/pci/drivers/i915/0000:[!0]?:*",
        "/sys/bus/pci/drivers/i915/0000:0[!0]:*",
    ),
    "npu": ("/dev/davinci[0-9]*",),
}


def has_driver(name: str) -> bool:
    """Whether Linux has a driver loaded for a built-in platform's hardware."""
    return any(glob(pattern) for pattern in _DRIVER_FILES.get(name, ()))


def accelerator_type() -> str | None:
    """The device type that this torch is built or extended for, whether or not a device is there."""
    device = torch.accelerator.current_accelerator()
    return device.type if device else None


def is_installed(platform: type[Platform]) -> bool:
    """Whether someone has installed the platform's real backend, and so expects to get it."""
    if simulation.simulated_device() == platform.device_type:
        return False
    if package := getattr(platform, "package", None):
        with suppress(Exception):  # For a dotted name, it imports the parent.
            return find_spec(package) is not None
    # pip gives a CUDA build to machines that have no GPU.
    return platform.device_type == accelerator_type() != "cuda"
