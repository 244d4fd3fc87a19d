"""Keeps an object on the host, whatever device tensors it holds."""

import io
import pickle
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from omnihal.runtime.errors import EngineError

T = TypeVar("T")


class _View(NamedTuple):
    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class _Pickler(pickle.Pickler):
    """Sets tensors and shared objects apart, and pickles what holds them together."""

    def __init__(self, file: io.BytesIO, device: torch.device, shared: tuple[type, ...]) -> None:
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

    def __init__(self, value: T, device: torch.device, shared: tuple[type, ...], room: float) -> None:
        """Objects of the `shared` types hold no weights, and are kept as they are.

        It takes at most `room` bytes, since a host that runs out may end the process and raise nothing.
        """
        pickler = _Pickler(structure := io.BytesIO(), device, shared)
        pickler.dump(value)
        if (needed := sum(whole.nbytes for whole in pickler.storages.values())) > room:
            raise EngineError(
                f"the weights need {needed / 2**20:.0f} MiB on the host, which has {room / 2**20:.0f} MiB "
                "for them; sleep at level 2"
            )
        self._device, self._structure = device, structure.getvalue()
        self._parts = pickler.parts
        self._storages = {address: whole.to("cpu") for address, whole in pickler.storages.items()}

    def restore(self) -> T:
        storages = {address: whole.to(self._device) for address, whole in self._storages.items()}
        parts = [storages[p.storage].as_strided(*p[1:]) if isinstance(p, _View) else p for p in self._parts]
        return _Unpickler(io.BytesIO(self._structure), parts).load()
