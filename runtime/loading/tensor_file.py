"""One safetensors file, open for as long as a load lasts."""

from contextlib import ExitStack

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.loading.checkpoint import ONLY_SAFETENSORS, Checkpoint
from omnihal.runtime.loading.shard import Shard

_PICKLES = (b"PK\x03\x04", b"\x80\x02\x8a")  # As torch.save writes them, in either of its formats.


class TensorFile:
    def __init__(self, checkpoint: Checkpoint, file: str, stack: ExitStack) -> None:
        try:
            self._handle = stack.enter_context(safe_open(checkpoint.path(file), framework="pt"))
        except (SafetensorError, OSError) as error:
            if checkpoint.read(file, 64).startswith(_PICKLES):
                raise CheckpointError(
                    f"{file} of {checkpoint.name} is a pickle; {ONLY_SAFETENSORS}"
                ) from None
            raise CheckpointError(
                f"{file} of {checkpoint.name} is truncated or damaged ({error!s:.200}); fetch it again"
            ) from error
        names = self._handle.keys()
        self.shapes = {name: tuple(self._handle.get_slice(name).get_shape()) for name in names}

    def number(self, name: str) -> float:
        return float(self._handle.get_tensor(name))

    def stored(self, name: str, shard: Shard | None = None) -> Tensor:
        """The stored values, which may lie in the mapped file and then keep it open."""
        stored: Tensor = (
            self._handle.get_tensor(name) if shard is None else self._handle.get_slice(name)[shard.slices]
        )
        return stored

    def view(self, name: str, shard: Shard | None = None) -> Tensor:
        """As `stored`, for values that need no scale."""
        stored = self.stored(name, shard)
        if not stored.is_floating_point() or stored.element_size() < 2:
            raise CheckpointError(
                f"the tensor {name} is {stored.dtype}; omnihal does not read quantised weights in this layout"
            )
        return stored


def copy_to(view: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A contiguous copy that is free of the mapped file. It crosses to the device in the narrower dtype."""
    narrow = view.dtype if view.element_size() < dtype.itemsize else dtype
    return view.to(narrow, copy=True, memory_format=torch.contiguous_format).to(device).to(dtype)
