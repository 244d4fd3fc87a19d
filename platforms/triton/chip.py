"""What the launchers need to know of a device to choose their tiles. Importing this needs no Triton."""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

MULTIPROCESSORS = 132
"""An H100's, to which the tiles are fitted."""


class Chip(NamedTuple):
    backend: str
    """Triton's name for its compiler: `cuda`, `hip`, or a vendor's own."""
    warp_size: int
    shared_bytes: int
    """The most shared memory that one program can have."""
    architecture: int | str = 0
    """As Triton names it: 90, or `gfx942`. 0 in the interpreter."""

    @property
    def converts_fp8(self) -> bool:
        """Whether it has instructions for e4m3fn. AMD's have another format, or none."""
        return self.backend == "cuda" and int(self.architecture) >= 89

    @property
    def selects_pointers(self) -> bool:
        """Whether `tl.where` may choose between two tensors' addresses, which AMD's compiler refuses."""
        return self.backend == "cuda"

    @property
    def few_registers(self) -> bool:
        """A Radeon thread has 256, and its matrix instructions need each operand twice over."""
        return self.backend == "hip" and self.warp_size == 32


_INTERPRETER = Chip("cuda", 32, 96 << 10)
_assumed: Chip | None = None


def chip_of(device: torch.device) -> Chip:
    return _assumed or _ask_driver(device)


@functools.cache
def _ask_driver(device: torch.device) -> Chip:
    if device.index is None:  # The interpreter has no driver to ask.
        return _INTERPRETER
    driver = importlib.import_module("triton").runtime.driver.active
    target, properties = driver.get_current_target(), driver.utils.get_device_properties(device.index)
    return Chip(target.backend, target.warp_size, properties["max_shared_mem"], target.arch)


@contextmanager
def assuming(chip: Chip) -> Iterator[None]:
    """Has every launcher in the process choose as it would on that chip."""
    global _assumed
    before, _assumed = _assumed, chip
    try:
        yield
    finally:
        _assumed = before
