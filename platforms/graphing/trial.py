"""An eager call that is watched op by op, and then undone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_VALUE_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
"""On the CPU these call no op."""
_SIZED_BY_VALUES = ("aten.where.default", "aten.nonzero_numpy.default", "aten.repeat_interleave.self_Tensor")
"""They lack torch's tag for it, because they are built of other ops."""
_NORMS = ("batch_norm", "instance_norm")
"""They may update running statistics, which their schemas do not say."""


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def on_host(values: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), values)


class Trial(TorchDispatchMode):
    """A tensor is *lasting* if it is older than the call, as inputs, weights and caches are."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._made: set[int] = set()
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._before: dict[object, tuple[Tensor, Tensor]] = {}
        self.lasting: dict[int, Tensor] = {}
        """By storage. Holding them keeps the memory that a graph points into."""
        self.ops: list[str] = []
        """Each with its numbers, shapes and lasting tensors: all that a capture freezes."""
        self.obstacle: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes a second.

    @property
    def written(self) -> list[Tensor]:
        """The parts of lasting tensors that the call changes."""
        return [tensor for tensor, _ in self._before.values()]

    def run(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Gives the result and what it has written, on the host."""
        with self.undoing():
            with _ValueReads(self), self:
                result = function(*inputs)
            return on_host((result, self.written))

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Afterwards, the written tensors and the random generators are as they were before the call."""
        device = self._device
        devices, kind = ([], "cuda") if device.type == "cpu" else ([device.index], device.type)
        with torch.random.fork_rng(devices, device_type=kind):
            try:
                yield
            finally:
                for tensor, before in reversed(self._before.values()):  # They may overlap.
                    tensor.copy_(before)
                for generator, state in reversed(self._generators):
                    generator.set_state(state)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.lift_fresh.default:  # `torch.tensor` has just made it.
            self._made.add(storage_of(args[0]))
        leaves = tree_leaves((args, kwargs))
        self.ops.append(f"{op}({', '.join(map(self._note, leaves))})")
        for tensor in _written(op, args, kwargs):
            self._save(tensor)
        result = op(*args, **kwargs)
        self._made |= {storage_of(x) for x in tensors_in(result)} - self.lasting.keys()
        if _reads_values(op, args, kwargs):
            self.obstacle = self.obstacle or f"it reads a tensor's values on the host, in {op}"
        return result

    def _note(self, value: object) -> str:
        if isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
            return "a generator"
        if not isinstance(value, Tensor):
            return repr(value)
        layout, storage = f"{list(value.shape)} from {value.storage_offset()}", storage_of(value)
        if storage in self._made:
            return layout
        self.lasting.setdefault(storage, value)
        return f"{layout} of {storage}"

    def _save(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        part = (storage, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        if storage not in self._made and part not in self._before:
            self._before[part] = tensor.detach(), on_host(tensor)
            if tensor.device != self._device:
                self.obstacle = f"it changes a tensor on {tensor.device}, and a graph runs on {self._device}"


class _ValueReads(TorchFunctionMode):
    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self._trial = trial

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _VALUE_READS:
            self._trial.obstacle = f"it reads a tensor's values on the host, in {function.__name__}"
        return function(*args, **kwargs or {})


def tensors_in(values: object) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = op._schema.arguments
    given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
    names = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    if op.overloadpacket.__name__.endswith(_NORMS):
        names += ["running_mean", "running_var"]
    return tensors_in([given.get(name) for name in names])


def _reads_values(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a Python value, or the size of a result, follows from what a tensor holds."""
    if op is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    if kwargs.get("output_size") is not None:
        return False
    tagged = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
    return bool(tagged) or op is torch.ops.aten.is_nonzero.default or str(op) in _SIZED_BY_VALUES
