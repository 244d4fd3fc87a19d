"""Collectives on device tensors, carried by gloo on their host aliases."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from omnihal.platforms.sim import private
from omnihal.platforms.sim.capture import captures
from omnihal.platforms.sim.launch import use
from omnihal.platforms.sim.state import state


def add_collective_backend(name: str) -> None:
    """Makes `init_process_group(name)` work, as a vendor's library would."""

    def create(store: Any, rank: int, size: int, timeout: Any) -> Any:
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    if dist.is_available():
        dist.Backend.register_backend(name, create, devices=[state.device.type, "cpu"])


def _map(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, tuple | list):
        return type(value)([_map(item, change) for item in value])
    return change(value) if isinstance(value, Tensor) else value


def _communicate(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    result = op(*args, **kwargs)
    if result is not None:
        private.wait_for_collective(result[-1] if isinstance(result, tuple) else result)
    return result


def collective(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Finishes before it returns, or in a capture is only recorded.

    The wait for other ranks holds up no other thread, except in a replay.
    """
    state.attempt("collective")
    timeline, originals = state.thread.timeline, {}

    def to_host(writes: bool, tensor: Tensor) -> Tensor:
        alias = tensor if tensor.is_cpu else use(timeline, tensor, writes)
        originals[id(alias)] = tensor
        return alias

    with private.below_autograd():
        with state.lock:
            host_args = [
                _map(value, functools.partial(to_host, not argument.name.startswith("input")))
                for value, argument in zip(args, private.arguments(op), strict=False)
            ]
        if capture := captures.get(timeline):
            capture.tape.append(functools.partial(_communicate, op, host_args, kwargs))
            return private.skipped_collective(op, args[0])
        return _map(_communicate(op, host_args, kwargs), lambda alias: originals[id(alias)])
