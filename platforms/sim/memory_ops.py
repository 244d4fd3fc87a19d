"""The kernels that allocate and copy."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from omnihal.platforms.sim import private, transfers, waits
from omnihal.platforms.sim.capture import captures
from omnihal.platforms.sim.host_op import HostOp
from omnihal.platforms.sim.launch import produce, use
from omnihal.platforms.sim.memory import allocation_of, check_room, host_empty, poison
from omnihal.platforms.sim.state import HOST, state
from omnihal.platforms.sim.violation import Rule, violation

aten = torch.ops.aten
_resize_in_place = private.cpu_kernel(aten.resize_.default)


def _allocate(size: Sequence[int], dtype: Any, device: Any, make: Callable[[torch.dtype], Tensor]) -> Tensor:
    if device is not None and device.index:
        raise violation(Rule.MIXING, f"there is no {device}; the simulator has one device in each process")
    dtype = dtype or torch.get_default_dtype()
    with state.lock, private.below_autograd():
        check_room(math.prod(size) * dtype.itemsize, dtype)
        timeline = state.thread.timeline
        tensor, _ = produce(timeline, make(dtype), written=False)
        whole = poison(allocation_of(tensor).whole(dtype))
        if capture := captures.get(timeline):
            capture.tape.append(functools.partial(poison, whole))
        return tensor


def empty(
    size: Sequence[int], *, dtype: Any = None, device: Any = None, memory_format: Any = None, **rest: object
) -> Tensor:
    return _allocate(
        size, dtype, device, lambda d: host_empty(size, dtype=d, device=HOST, memory_format=memory_format)
    )


def empty_strided(
    size: Sequence[int], stride: Sequence[int], *, dtype: Any = None, device: Any = None, **rest: object
) -> Tensor:
    make = private.binding("empty_strided")
    return _allocate(size, dtype, device, lambda d: make(size, stride, dtype=d, device=HOST))


def resize(tensor: Tensor, size: Sequence[int], *, memory_format: Any = None) -> Tensor:
    with state.lock, private.below_autograd():
        offset, held = int(tensor.storage_offset()), allocation_of(tensor).nbytes // tensor.itemsize
        if math.prod(size) and offset + math.prod(size) > held:
            grown = empty([offset + math.prod(size)], dtype=tensor.dtype)
            if held:
                copy(grown[:held], tensor.as_strided((held,), (1,), 0))
            tensor.set_(grown[offset:])  # type: ignore[call-overload]
        _resize_in_place(tensor, size, memory_format=memory_format)
        return tensor


def detach_storage(tensor: Tensor) -> Tensor:
    with private.below_autograd():
        return tensor.set_(empty([0], dtype=tensor.dtype))  # type: ignore[call-overload]


def copy(target: Tensor, source: Tensor | float, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        return target.fill_(source)
    with state.lock, private.below_autograd():
        timeline = state.thread.timeline
        host = target if target.is_cpu else source if source.is_cpu else None
        state.attempt("device copy" if host is None else "download" if host is target else "upload")
        late = host is not None and non_blocking and transfers.pinned_log(host) is not None
        # A driver stages pageable memory before the call returns, and waits for no earlier work.
        blocks = host is not None and not late and (host is target or not non_blocking)
        if blocks:
            waits.check_wait(f"a blocking copy {'to' if host is target else 'from'} the host", timeline)
        elif host is not None and not late and timeline in captures:
            waits.check_captures("a copy from pageable memory", timeline)
        read = source if source is host else use(timeline, source, False)
        write = target if target is host else use(timeline, target, True)
        run: Callable[[Tensor, Tensor], object] = Tensor.copy_
        if late:
            run = transfers.download if target is host else transfers.upload
        if capture := captures.get(timeline):
            capture.tape.append(functools.partial(run, write, read))
            if target is not host:
                write.copy_(read)
        else:
            if blocks:  # Earlier downloads to this host memory complete first.
                waits.learn(timeline.mark())
            run(write, read)
            if blocks:
                waits.learn(timeline.mark())
        return target


def copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    return copy(target, source, non_blocking)


@functools.cache
def _convert_on_device() -> HostOp:
    return HostOp(aten._to_copy.default)


def to_copy(source: Tensor, *, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    device = device or source.device
    dtype, layout = options.get("dtype"), options.get("memory_format") or torch.preserve_format
    if device == source.device:
        return _convert_on_device()(source, dtype=dtype, memory_format=layout)
    target = private.binding("empty_like")(source, dtype=dtype, device=device, memory_format=layout)
    if target.is_cpu and non_blocking:
        transfers.pin(target)
    return target if target.is_meta else copy(target, source, non_blocking)


def record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    allocation = allocation_of(tensor)
    allocation.shared_with = tuple({*allocation.shared_with, stream.stream_id})


KERNELS: dict[str, Callable[..., Any]] = {
    "empty.memory_format": empty,
    "empty_strided": empty_strided,
    "resize_": resize,
    "set_": detach_storage,
    "copy_": copy,
    "_copy_from": copy_from,
    "_to_copy": to_copy,
    "record_stream": record_stream,
}
