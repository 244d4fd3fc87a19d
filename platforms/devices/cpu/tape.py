"""The CPU's graphs: runs of C kernels, each replayed in one call, and the torch ops between them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from omnihal.platforms.devices.cpu import launch
from omnihal.platforms.devices.cpu.pool import Pool

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class Tape:
    def __init__(self) -> None:
        self.calls: list[Callable[[], object]] = []
        self.kept: list[object] = []
        """The owners of the memory that the C kernels point into."""

    def replay(self) -> None:
        for call in self.calls:
            call()

    def release(self) -> None:
        self.calls, self.kept = [], []


@contextmanager
def record(pool: Pool) -> Iterator[Tape]:
    tape, recorder = Tape(), _Recorder(pool)
    pool.start_capture()
    _push_mode(recorder)  # `with` would also save and restore globals of torch's, under other threads' feet.
    launch.capture.recorder = recorder
    try:
        yield tape
    finally:
        launch.capture.recorder = None
        _pop_mode()
    tape.kept = [pool, *recorder.kept]
    for native, group in groupby(recorder.steps, lambda step: isinstance(step, bytes)):
        steps = list(group)
        tape.calls += [partial(launch.run, b"".join(steps))] if native else steps


class _Recorder(TorchDispatchMode):
    """An op that writes to no older tensor does run, on whatever its inputs hold, and that tells its
    results' layout and which of them are views. The C kernels do not run."""

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool
        self.steps: list[Any] = []
        """The words of a launch, or a call."""
        self.kept: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes a second.

    def add_launch(self, words: bytes, tensors: list[Tensor]) -> None:
        self.steps.append(words)
        self.kept += [tensor for tensor in tensors if not self.made(tensor)]

    def made(self, tensor: Tensor) -> bool:
        return self._pool.holds(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "c10d":
            return self._collective(op, args, kwargs)
        if op is torch.ops.aten.detach_.default:  # `torch.tensor` ends with it, and it changes no value.
            return args[0]
        if op._schema.is_mutable:
            return self._write(op, args, kwargs)
        result = op(*args, **kwargs)
        if not isinstance(result, Tensor | tuple | list):
            raise RuntimeError(f"{op} gives Python a value, which a graph cannot do")
        if isinstance(result, Tensor) and op.overloadpacket.__name__ in _ALLOCATIONS:
            return self._allocate(result)
        inputs = {tensor.untyped_storage()._cdata for tensor in _tensors((args, tuple(kwargs.values())))}
        if all(tensor.untyped_storage()._cdata in inputs for tensor in _tensors(result)):
            return result
        result = _mapped(lambda tensor: self._pool.take(tensor).copy_(tensor), result)
        outputs = [self._pool.alias(tensor) for tensor in _tensors(result)]
        self.steps.append(partial(_call_into, self._bound(op, args, kwargs), outputs))
        return result

    def _allocate(self, like: Tensor) -> Tensor:
        """An op may index with what a C kernel has yet to write, so that reads as 0."""
        tensor = self._pool.take(like)
        return tensor if tensor.is_floating_point() else tensor.zero_()

    def _write(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.inplace_view in op.tags:
            raise RuntimeError(f"{op} changes a tensor's layout, which a graph cannot do")
        self.steps.append(self._bound(op, args, kwargs))
        parameters = op._schema.arguments
        given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
        written = [given[p.name] for p in parameters if p.alias_info and p.alias_info.is_write]
        if all(map(self.made, _tensors(written))):
            return op(*args, **kwargs)
        return None if not op._schema.returns else written[0] if len(written) == 1 else tuple(written)

    def _collective(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """It writes to its first argument, which its schema does not say, and gives a handle to wait on."""
        self.steps.append(partial(_call_and_wait, self._bound(op, args, kwargs)))
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        handle = _distributed()._create_work_from_future(done).boxed()
        return handle if len(op._schema.returns) == 1 else (args[0], handle)

    def _bound(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
        keep = partial(_mapped, self._pool.alias)
        return partial(op, *keep(args), **{name: keep(value) for name, value in kwargs.items()})


def _call_into(call: Callable[[], Any], outputs: list[Tensor]) -> None:
    for output, result in zip(outputs, _tensors(call()), strict=True):
        output.copy_(result)


def _call_and_wait(call: Callable[[], Any]) -> None:
    result = call()
    _distributed().Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def _distributed() -> Any:
    return torch._C._distributed_c10d


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_mapped(change, item) for item in value)
    return change(value) if isinstance(value, Tensor) else value
