"""Reads a checkpoint's tensors one at a time, and accounts for every one of them."""

import math
import os
import reprlib
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Protocol

import torch
from torch import Tensor

from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.runtime.adapter_files import ADAPTER_CONFIG, find_adapter
from omnihal.runtime.checkpoint import ONLY_SAFETENSORS, Checkpoint, first_few
from omnihal.runtime.cut import Cut
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.lora import Adapter
from omnihal.runtime.ranks import Group
from omnihal.runtime.tensor_file import TensorFile, copy_to


class TensorSource(Protocol):
    shapes: Mapping[str, tuple[int, ...]] | None
    """Every tensor that the source holds. None where it makes whatever it is asked for."""

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, cut: Cut | None
    ) -> Tensor:
        """A contiguous tensor that the caller owns. `shape` is the whole one's."""


class SafetensorsSource:
    def __init__(self, checkpoint: Checkpoint, folder: str, stack: ExitStack) -> None:
        self._files: dict[str, TensorFile] = {}
        for shard in _shard_files(checkpoint, folder):
            file = TensorFile(checkpoint, shard, stack)
            for name in file.shapes:
                if self._files.setdefault(name, file) is not file:
                    raise CheckpointError(f"two shards of {checkpoint.name} hold the tensor {name}")
        self.shapes: Mapping[str, tuple[int, ...]] | None = {
            name: file.shapes[name] for name, file in self._files.items()
        }

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, cut: Cut | None
    ) -> Tensor:
        return copy_to(self._files[name].view(name, cut), dtype, device)


def _shard_files(checkpoint: Checkpoint, folder: str) -> list[str]:
    base = PurePosixPath(folder)
    single, index = str(base / "model.safetensors"), str(base / "model.safetensors.index.json")
    if checkpoint.has(single):
        return [single]
    if not checkpoint.has(index):
        raise CheckpointError(f"{checkpoint.name} has no {single}; convert its weights: {ONLY_SAFETENSORS}")
    shards = checkpoint.json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise CheckpointError(f"{index} of {checkpoint.name} has no weight_map")
    for shard in shards.values():
        named = f"{index} of {checkpoint.name} names the shard"
        if not isinstance(shard, str) or "/" in shard or "\\" in shard:
            raise CheckpointError(f"{named} {reprlib.repr(shard)}, outside its folder")
        if len(shard) > 255:
            raise CheckpointError(f"{named} {reprlib.repr(shard)}, which is longer than a file's name can be")
        if not shard.endswith(".safetensors"):
            raise CheckpointError(f"{named} {reprlib.repr(shard)}; {ONLY_SAFETENSORS}")
    return [str(base / shard) for shard in sorted(set(shards.values()))]


class RandomSource:
    """Weights that depend on their names alone, at scales that keep activations finite."""

    shapes: Mapping[str, tuple[int, ...]] | None = None

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, cut: Cut | None
    ) -> Tensor:
        make = RandomTensors(device, zlib.crc32(name.encode()))
        if len(shape) > 1:
            # Full-size matrices hold bfloat16 values, as released ones do: a platform may read those faster.
            released = dtype == torch.float32 and math.prod(shape) >= 1 << 20
            std = 0.6 * math.prod(shape[1:]) ** -0.5
            whole = make.normal(shape, torch.bfloat16 if released else dtype, std=std).to(dtype)
        else:
            whole = make.normal(shape, dtype, std=0.05, mean=0 if name.endswith("bias") else 1)
        return whole if cut is None else whole[cut.slices].clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Weights:
    """The tensors under one name prefix. Layers take theirs as they are built."""

    source: TensorSource
    dtype: torch.dtype
    device: torch.device
    check_open: Callable[[], None]
    shards: Group
    adapter: Adapter | None
    prefix: str = ""
    taken: set[str] = field(default_factory=set)
    unused: dict[str, str] = field(default_factory=dict)
    """Why each tensor that the model leaves out is not needed."""
    ties: dict[str, str] = field(default_factory=dict)
    """The name under which each tied weight is stored."""

    def __truediv__(self, part: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{part}.")

    def take(
        self, name: str, *shape: int, dtype: torch.dtype | None = None, cut: Cut | None = None
    ) -> Tensor:
        """`shape` is the whole tensor's, of which only `cut` is read."""
        self.check_open()
        name, shapes, dtype = self.prefix + name, self.source.shapes, dtype or self.dtype
        stored = self.ties.get(name, name)
        if shapes is not None and stored not in shapes:
            raise CheckpointError(f"the checkpoint lacks the tensor {stored}")
        if shapes is not None and shapes[stored] != shape:
            raise CheckpointError(
                f"the tensor {stored} is {list(shapes[stored])}; the config says {list(shape)}"
            )
        self.taken.add(name)
        if self.adapter is None or not self.adapter.changes(name):
            return self.source.read(stored, shape, dtype, self.device, cut)
        base = partial(self.source.read, stored, shape, torch.float32, self.device, cut)
        return self.adapter.merge(name, shape, self.device, cut, base).to(dtype)

    def tie(self, name: str, to: str) -> bool:
        """Makes `name` read the tensor `to`. False if the adapter sets them apart, so that each is taken."""
        self.leave(name, f"it is tied to {to}")
        name, to = self.prefix + name, self.prefix + to
        self.ties[name] = to
        if self.adapter is None:
            return True
        self.adapter.tie(name, to)
        return not (self.adapter.changes(name) or self.adapter.changes(to))

    def leave(self, name: str, reason: str) -> None:
        """Accounts for a tensor, or all those under a name, that the model does not need."""
        name = self.prefix + name
        for stored in self.source.shapes or ():
            if stored == name or stored.startswith(name + "."):
                self.unused[stored] = reason

    def check_all_accounted_for(self) -> None:
        if extra := sorted(set(self.source.shapes or ()) - self.taken - set(self.unused)):
            raise CheckpointError(f"the checkpoint has unexpected tensors: {first_few(extra)}")
        if self.adapter is not None:
            self.adapter.check_all_landed(self.taken)


@dataclass(frozen=True)
class WeightLoader:
    checkpoint: Checkpoint
    dtype: torch.dtype
    device: torch.device
    random: bool = False
    check_open: Callable[[], None] = lambda: None
    """Called before each tensor. It raises to abandon the load."""
    shards: Group = field(default_factory=Group)
    """The ranks that layers are cut over."""
    lora: str | None = None
    lora_scale: float = 1.0
    memory: int = sys.maxsize
    """All that the device has, in bytes."""

    def check_room(self, weight_count: int) -> None:
        """Refuses a model that cannot fit, which on the host would otherwise be killed in mid-load."""
        if (needed := weight_count * self.dtype.itemsize // self.shards.size) > self.memory:
            remedy = "set dtype to bfloat16, " * (self.dtype.itemsize > 2)
            raise InvalidRequest(
                f"the weights need at least {needed / 2**30:.1f} GiB, and the device has "
                f"{self.memory / 2**30:.1f} GiB; {remedy}use a larger device, or raise tensor_parallel"
            )

    @contextmanager
    def open(self, folder: str = "") -> Iterator[Weights]:
        """The weights in one folder of the checkpoint. Leaving fails if any is neither taken nor left."""
        with ExitStack() as stack:
            adapter = None if self.lora is None else Adapter(find_adapter(self.lora), self.lora_scale, stack)
            source = self.source(folder, stack)
            weights = Weights(source, self.dtype, self.device, self.check_open, self.shards, adapter)
            yield weights
            weights.check_all_accounted_for()

    def source(self, folder: str, stack: ExitStack) -> TensorSource:
        return RandomSource() if self.random else SafetensorsSource(self.checkpoint, folder, stack)

    def fingerprint(self) -> object:
        """Stays equal for as long as the files of the weights and the adapter keep their sizes and times."""
        paths: list[Path] = []
        if self.lora is not None:
            with suppress(CheckpointError):
                paths += [adapter := find_adapter(self.lora), adapter.with_name(ADAPTER_CONFIG)]
        if not self.random and (root := self.checkpoint.folder):
            for folder in {"", *(file.parent.name for file in root.glob("*/model.safetensors*"))}:
                with suppress(CheckpointError):  # A load names what is wrong, if it needs this folder.
                    paths += [root / file for file in _shard_files(self.checkpoint, folder)]
        stats = {str(path): path.stat() for path in paths if os.path.isfile(path)}
        return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}
