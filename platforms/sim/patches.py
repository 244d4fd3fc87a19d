"""Replaces the parts of torch that need a native allocator or generator, which a Python backend lacks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from omnihal.platforms.sim import private
from omnihal.platforms.sim.generators import Generator
from omnihal.platforms.sim.memory import allocation_of
from omnihal.platforms.sim.state import state
from omnihal.platforms.sim.transfers import pin, pinned_log
from omnihal.platforms.sim.violation import Rule, violation

_FACTORIES = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_OTHER_FACTORIES = ("tensor", "arange", "randperm", "empty_strided")
_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full")


def _pinned(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu:
        raise violation(Rule.MIXING, f"only host memory can be pinned, and this is on {tensor.device}")
    return pin(tensor)


def _pinning(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(factory)
    def wrapper(*args: Any, pin_memory: bool | None = False, **kwargs: Any) -> Tensor:
        tensor = factory(*args, **kwargs)
        return _pinned(tensor) if pin_memory else tensor

    return wrapper


def _is_pinned(tensor: Tensor, device: object = None) -> bool:
    return pinned_log(tensor) is not None


def _pin_memory(tensor: Tensor, device: object = None) -> Tensor:
    return tensor if _is_pinned(tensor) else _pinned(tensor.clone())


def _new_storage(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """torch would call the device's allocator, which is a null pointer."""
    device = kwargs.get("device")
    if device is None or torch.device(device).type != state.device.type:
        return super(torch.UntypedStorage, cls).__new__(cls, *args, **kwargs)
    if args and not isinstance(args[0], int):
        return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
    return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()


def _printing(torch_repr: Callable[..., str]) -> Callable[..., str]:
    """A debugger or a failing test may print a tensor without breaking a rule or finishing a copy."""

    def wrapper(tensor: Tensor, **kwargs: Any) -> str:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.device != state.device:
            return torch_repr(tensor, **kwargs)
        with private.below_autograd():
            return f"{torch_repr(allocation_of(tensor).alias(tensor))[:-1]}, device='{state.device}')"

    return wrapper


def patch_torch() -> None:
    private.prepare_to_wrap_factories()
    for name in (*_FACTORIES, *(f"{name}_like" for name in _FACTORIES), *_OTHER_FACTORIES):
        wrapper = _pinning(getattr(torch, name))
        private.keep_scriptable(wrapper, name)
        setattr(torch, name, wrapper)
    replacements: list[tuple[object, str, object]] = [
        *((Tensor, name, _pinning(getattr(Tensor, name))) for name in _METHODS),
        (Tensor, "is_pinned", _is_pinned),
        (Tensor, "pin_memory", _pin_memory),
        (Tensor, "__repr__", _printing(Tensor.__repr__)),
        (torch, "Generator", Generator),
        (torch.UntypedStorage, "__new__", staticmethod(_new_storage)),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
