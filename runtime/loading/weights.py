"""Reads a checkpoint's tensors one at a time, and accounts for every one of them."""

import math
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, filterfalse
from typing import Protocol

import torch
from torch import Tensor

from omnihal.platforms.ops.quantise import INT4_GROUP, quantise
from omnihal.platforms.ops.quantised_weight import QuantisedWeight, Weight, concatenate
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.runtime.distributed.ranks import Group, PipelineStage
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.loading.adapter_files import find_adapter
from omnihal.runtime.loading.checkpoint import Checkpoint, first_few
from omnihal.runtime.loading.lora import Adapter, LowRank
from omnihal.runtime.loading.packed_matrix import PackedMatrix, cut, find_packed, spare_tensors
from omnihal.runtime.loading.quantised_format import WHOLE, Scheme, layout_to_make, read_format
from omnihal.runtime.loading.shard import Shard
from omnihal.runtime.loading.tensor_file import TensorFile, copy_to
from omnihal.runtime.loading.weight_files import Fingerprint, fingerprint, weight_files

_AT_A_TIME = 1 << 21
"""The most weights that are held unquantised on their way to being quantised."""


class TensorSource(Protocol):
    shapes: Mapping[str, tuple[int, ...]] | None
    """Every tensor that the source holds. None where it makes whatever it is asked for."""

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, shard: Shard | None
    ) -> Tensor:
        """A contiguous tensor that the caller owns. `shape` is the whole one's."""

    def equal(self, first: str, second: str) -> bool:
        """Whether two tensors hold the same values."""


class SafetensorsSource:
    """A quantised matrix shows as one tensor, which `read` dequantises."""

    def __init__(self, checkpoint: Checkpoint, folder: str, stack: ExitStack) -> None:
        self._files: dict[str, TensorFile] = {}
        for file_name in weight_files(checkpoint, folder):
            file = TensorFile(checkpoint, file_name, stack)
            for name in file.shapes:
                if self._files.setdefault(name, file) is not file:
                    raise CheckpointError(f"two shards of {checkpoint.name} hold the tensor {name}")
        self.packed = find_packed(checkpoint, folder, self._files)
        self.spare = spare_tensors(self._files, self.packed)
        parts = {part for matrix in self.packed.values() for part in matrix.names}
        self.shapes: Mapping[str, tuple[int, ...]] | None = {
            **{name: file.shapes[name] for name, file in self._files.items() if name not in parts},
            **{name: matrix.shape for name, matrix in self.packed.items()},
        }

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, shard: Shard | None
    ) -> Tensor:
        if name in self.packed:
            return self.packed[name].read(device, shard).dequantise(dtype)
        return copy_to(self._files[name].view(name, shard), dtype, device)

    def equal(self, first: str, second: str) -> bool:
        if first in self.packed or second in self.packed:
            return False
        return torch.equal(self._files[first].view(first), self._files[second].view(second))


class RandomSource:
    """Weights that depend on their names alone, at scales that keep activations finite."""

    shapes: Mapping[str, tuple[int, ...]] | None = None

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, shard: Shard | None
    ) -> Tensor:
        make = RandomTensors(device, zlib.crc32(name.encode()))
        if len(shape) > 1:
            # Full-size matrices hold bfloat16 values, as released ones do: a platform may read those faster.
            released = dtype == torch.float32 and math.prod(shape) >= 1 << 20
            std = 0.6 * math.prod(shape[1:]) ** -0.5
            whole = make.normal(shape, torch.bfloat16 if released else dtype, std=std).to(dtype)
        else:
            whole = make.normal(shape, dtype, std=0.05, mean=0 if name.endswith("bias") else 1)
        return whole if shard is None else whole[shard.slices].clone(memory_format=torch.contiguous_format)

    def equal(self, first: str, second: str) -> bool:
        return first == second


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
    quantize: str | None = None
    """The layout that `matrix` rounds unquantised matrices to."""
    packed: Mapping[str, PackedMatrix] = field(default_factory=dict)
    """The matrices that are stored quantised."""
    expert_parallel: int = 1
    """Among how many parts of `shards` a layer's experts are shared out."""
    elsewhere: set[str] = field(default_factory=set)
    """The modules that other ranks load, and account for."""

    def __truediv__(self, part: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{part}.")

    @property
    def unquantised(self) -> "Weights":
        """The same, for layers that `quantize` leaves alone."""
        return replace(self, quantize=None)

    @property
    def for_head(self) -> "Weights":
        """The same, for a text model's head."""
        return replace(self, quantize=head_layout(self.quantize))

    def take(
        self, name: str, *shape: int, dtype: torch.dtype | None = None, shard: Shard | None = None
    ) -> Tensor:
        """`shape` is the whole tensor's, of which only `shard` is read."""
        name, dtype = self.prefix + name, dtype or self.dtype
        stored = self._claim(name, shape)
        if self.adapter is None or not self.adapter.changes(name):
            return self.source.read(stored, shape, dtype, self.device, shard)
        base = partial(self.source.read, stored, shape, torch.float32, self.device, shard)
        return self.adapter.merge(name, shape, self.device, shard, base).to(dtype)

    def matrix(self, name: str, outputs: int, inputs: int, shard: Shard | None = None) -> Weight:
        """As `take`, for a matrix that only `project` reads, and which may therefore be quantised."""
        whole_name = self.prefix + name
        if self.ties.get(whole_name, whole_name) in self.packed:
            if self.adapter is None or not self.adapter.changes(whole_name):
                return self.packed[self._claim(whole_name, (outputs, inputs))].read(self.device, shard)
        elif self.quantize and not (self.quantize == "int4" and inputs % 2):
            return self._quantised(name, outputs, inputs, shard, self.quantize)
        return self.take(name, outputs, inputs, shard=shard)

    def matrix_and_update(
        self, name: str, outputs: int, inputs: int, shard: Shard | None = None
    ) -> tuple[Weight, LowRank | None]:
        """As `matrix`, but one that is stored quantised stays so, and the adapter's update comes beside it.

        Merged and quantised again, most of a small update would be rounded away.
        """
        apart = self.adapter if self.prefix + name in self.packed else None
        if apart is None or not (update := apart.unmerged(self.prefix + name, (outputs, inputs), shard)):
            return self.matrix(name, outputs, inputs, shard), None
        weight = replace(self, adapter=None).matrix(name, outputs, inputs, shard)
        return weight, LowRank(*(copy_to(factor, self.dtype, self.device) for factor in update))

    def _quantised(
        self, name: str, outputs: int, inputs: int, shard: Shard | None, layout: str
    ) -> QuantisedWeight:
        """Whole rows are rounded and then cut, so the result does not depend on the number of ranks."""
        rows, columns = (shard, None) if shard and shard.axis == 0 else (Shard(0, 0, outputs), shard)
        # A source that makes its tensors would make the whole one for each run of rows.
        step = outputs if self.source.shapes is None else max(_AT_A_TIME // inputs, 1)
        dtype = self.dtype if self.source.shapes is None else torch.float32
        runs = [Shard(0, at, min(at + step, rows.stop)) for at in range(rows.start, rows.stop, step)]
        take = partial(self.take, name, outputs, inputs, dtype=dtype)
        weight = concatenate([cut(quantise(take(shard=run), layout), columns) for run in runs])
        assert isinstance(weight, QuantisedWeight)
        return weight

    def _claim(self, name: str, shape: tuple[int, ...]) -> str:
        """Checks a tensor and accounts for it. Gives the name under which it is stored."""
        self.check_open()
        stored, shapes = self.ties.get(name, name), self.source.shapes
        if shapes is not None and stored not in shapes:
            raise CheckpointError(f"the checkpoint lacks the tensor {stored}")
        if shapes is not None and shapes[stored] != shape:
            raise CheckpointError(
                f"the tensor {stored} is {list(shapes[stored])}; the config says {list(shape)}"
            )
        self.taken.add(name)
        return stored

    def tie(self, name: str, to: str) -> bool:
        """Makes two weights read one tensor, whichever of them is stored. False if each must be taken.

        They stay apart if the checkpoint holds both with different values, as in transformers, or if the
        adapter changes either.
        """
        name, to, shapes = self.prefix + name, self.prefix + to, self.source.shapes or {}
        if name in shapes and to in shapes and not self.source.equal(name, to):
            return False
        stored, twin = (name, to) if name in shapes and to not in shapes else (to, name)
        self.ties[twin] = stored
        self.unused[name] = f"it is tied to {to}"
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

    def leave_to_other_ranks(self, *modules: str | int) -> None:
        self.elsewhere.update(f"{self.prefix}{module}" for module in modules)

    def _is_claimed(self, name: str) -> bool:
        return name in self.taken or not self.elsewhere.isdisjoint(
            accumulate(name.split("."), "{}.{}".format)
        )

    def check_all_accounted_for(self) -> None:
        if extra := sorted(filterfalse(self._is_claimed, set(self.source.shapes or ()) - set(self.unused))):
            raise CheckpointError(f"the checkpoint has unexpected tensors: {first_few(extra)}")
        if self.adapter is not None:
            self.adapter.check_all_merged(self._is_claimed)


def head_layout(quantize: str | None) -> str | None:
    """An int8 head adds about 0.2% to perplexity. An FP8 one would add 1%, and an int4 one 9%."""
    return "int8" if quantize in ("int8", "int4") else None


@dataclass(frozen=True)
class WeightLoader:
    checkpoint: Checkpoint
    dtype: torch.dtype
    device: torch.device
    random: bool = False
    check_open: Callable[[], None] = lambda: None
    """Called before each tensor. It raises to abandon the load."""
    shards: Group = field(default_factory=Group)
    """The ranks that layers are sharded over."""
    lora: str | None = None
    """The path of an adapter's tensors."""
    lora_scale: float = 1.0
    memory: int = sys.maxsize
    """All that the device has, in bytes."""
    quantize: str | None = None
    expert_parallel: int = 1
    stage: PipelineStage = field(default_factory=PipelineStage)

    def bytes_of(self, layers: int, head: int = 0) -> float:
        """What this many weights of the layers' matrices, and of a text model's head, take on the device."""
        format, made = read_format(self.checkpoint), self._layout_to_make()
        each = min(scheme.bytes_per_weight for scheme in format.schemes) if format else self.dtype.itemsize
        if made:
            each = Scheme(made, (1, INT4_GROUP if made == "int4" else WHOLE)).bytes_per_weight
        return layers * each + head * (1 if head_layout(made) else self.dtype.itemsize)

    def _layout_to_make(self) -> str | None:
        return layout_to_make(self.checkpoint, self.quantize, self.random)

    def check_room(self, weight_count: int, unquantised: int = 0) -> None:
        """Refuses a model that cannot fit, which on the host would otherwise be killed in mid-load.

        Of the weights, that many stay `unquantised`.
        """
        size = self.dtype.itemsize
        needed = (self.bytes_of(weight_count - unquantised) + unquantised * size) / self.shards.size
        if needed > self.memory:
            remedy = "set dtype to bfloat16, " * (size > 2) + "set quantize, " * (self.bytes_of(1) == size)
            raise InvalidRequest(
                f"the weights need at least {needed / 2**30:.1f} GiB, and the device has "
                f"{self.memory / 2**30:.1f} GiB; {remedy}use a larger device, or raise tensor_parallel"
            )

    @contextmanager
    def open(self, folder: str = "", view: Callable[[Weights], Weights] = replace) -> Iterator[Weights]:
        """The weights in one folder of the checkpoint. Leaving fails if any is neither taken nor left.

        A `view` shows the stored tensors under the names that the model and its adapters know.
        """
        with ExitStack() as stack:
            adapter = None if self.lora is None else Adapter(find_adapter(self.lora), self.lora_scale, stack)
            source = self.source(folder, stack)
            weights = Weights(source, self.dtype, self.device, self.check_open, self.shards, adapter)
            weights = replace(weights, quantize=self._layout_to_make(), expert_parallel=self.expert_parallel)
            if isinstance(source, SafetensorsSource) and source.packed:
                weights = replace(weights, quantize=None, packed=source.packed, unused=source.spare)
            yield (weights := view(weights))
            weights.check_all_accounted_for()

    def source(self, folder: str, stack: ExitStack) -> TensorSource:
        return RandomSource() if self.random else SafetensorsSource(self.checkpoint, folder, stack)

    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.checkpoint, self.random, self.lora)
