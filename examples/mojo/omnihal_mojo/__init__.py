"""The omnihal platform for torch-mojo-backend, which has no streams, events, pinning or graphs."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec

import torch

from omnihal.platforms import Accelerator, Kernel, PlatformInfo, Plugin, Probe, host_kernel
from omnihal_mojo.missing_ops import register_missing_ops


@functools.cache
def _register_backend() -> torch.library.Library:
    """The cache keeps the library, and with it the added ops, for the life of the process."""
    from torch_mojo_backend import register_mojo_devices

    register_mojo_devices()
    return register_missing_ops()


class MojoPlatform(Accelerator):
    device_type = "mojo"

    def __init__(self, index: int = 0) -> None:
        # Not in `probe`: this takes torch's one slot for outside backends, and listing platforms must not.
        _register_backend()
        super().__init__(index)

    @classmethod
    def probe(cls) -> Probe:
        if find_spec("torch_mojo_backend") is None:
            return Probe(False, "torch_mojo_backend is not installed; pip install torch-mojo-backend==0.3.1")
        return Probe(True)

    @property
    def info(self) -> PlatformInfo:
        base = super().info
        backend = ("torch-mojo-backend", version("torch-mojo-backend"))
        return replace(base, versions=(*base.versions, backend), dtypes=(torch.float32,))

    def kernels(self, op: str) -> Sequence[Kernel]:
        # Sampling needs sort, gather and bit shifts, and the backend has none of them.
        return (host_kernel(op),) if op == "sample" else ()


# `auto` never takes it, since its first run compiles for minutes.
PLUGIN = Plugin(MojoPlatform, interface=1, priority=None)
