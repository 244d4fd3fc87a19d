"""Keeps an object on the host, whatever device tensors it holds."""

import io
import pickle
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from omnihal.runtime.errors import EngineError
from omnihal.runtime.execution.pinned_memory import PinnedMemory

T = TypeVar("T")

_PIECE_BYTES = 1 << 24
"""Large enough to copy at full speed, and small enough to fill each block of pinned memory."""


class _View(NamedTuple):
    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class _Pickler(pickle.Pickler):
    """Sets tensors and shared objects apart, and pickles what holds them together."""

    def __init__(self, file: io.BytesIO, device: torch.device | None, shared: tuple[type, ...]) -> None:
        super().__init__(file)
        self._device, self._shared = device, shared
        self.parts: list[object] = []
        self.storages: dict[int, Tensor] = {}

    def persistent_id(self, item: object) -> int | None:
        if isinstance(item, Tensor) and item.device == self._device:
            item = self._set_apart(item)
        elif not isinstance(item, (Tensor, *self._shared)):
            return None
        self.parts.append(item)
        return len(self.parts) - 1

    def _set_apart(self, tensor: Tensor) -> _View:
        storage = tensor.untyped_storage()
        if (address := storage.data_ptr()) not in self.storages:
            self.storages[address] = tensor.as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
        return _View(address, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, parts: list[object]) -> None:
        super().__init__(file)
        self._parts = parts

    def persistent_load(self, index: int) -> object:
        return self._parts[index]


class HostCopy(Generic[T]):
    """Neither making it nor restoring it changes its source, so either may fail and lose nothing.

    Tensors that share memory do so again when restored.
    """

    def __init__(self, value: T, memory: PinnedMemory, shared: tuple[type, ...], room: float) -> None:
        """Objects of the `shared` types hold no weights, and are kept as they are.

        It allocates at most `room` bytes, since a host that runs out may end the process and raise nothing.
        """
        self._platform = platform = memory.platform
        leaving = None if platform.info.is_host else platform.device  # The host's own tensors stay put.
        pickler = _Pickler(structure := io.BytesIO(), leaving, shared)
        pickler.dump(value)
        pieces = _pieces(pickler.storages)
        sizes = [piece.nbytes for piece in pieces]
        if (needed := memory.lacks(sizes)) > room:
            raise EngineError(
                f"the weights need {needed / 2**20:.0f} MiB on the host, which has {room / 2**20:.0f} MiB "
                "for them; sleep at level 2"
            )
        self._structure, self._parts = structure.getvalue(), pickler.parts
        self._storages = {address: (len(whole), whole.dtype) for address, whole in pickler.storages.items()}
        self._pinned = [raw.view(like.dtype) for raw, like in zip(memory.pieces(sizes), pieces, strict=True)]
        self._copy(self._pinned, pieces)

    def restore(self) -> T:
        storages = {
            address: torch.empty(size, dtype=dtype, device=self._platform.device)
            for address, (size, dtype) in self._storages.items()
        }
        self._copy(_pieces(storages), self._pinned)
        parts = [storages[p.storage].as_strided(*p[1:]) if isinstance(p, _View) else p for p in self._parts]
        return _Unpickler(io.BytesIO(self._structure), parts).load()

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        stream = self._platform.current_stream()
        for target, source in zip(targets, sources, strict=True):
            stream.copy(target, source)
        self._platform.synchronize()


def _pieces(storages: dict[int, Tensor]) -> list[Tensor]:
    return [
        p for whole in storages.values() if len(whole) for p in whole.split(_PIECE_BYTES // whole.itemsize)
    ]
