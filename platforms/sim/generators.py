"""Device generators. torch can make only host ones, so the simulator remembers which stand for the device."""

import weakref
from typing import Any

import torch

from omnihal.platforms.sim import private
from omnihal.platforms.sim.capture import captures
from omnihal.platforms.sim.ordering import Timeline
from omnihal.platforms.sim.state import HOST, state
from omnihal.platforms.sim.violation import Rule, violation

_TorchGenerator: Any = torch.Generator
_on_device: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class _DeviceGenerator(_TorchGenerator):
    @property
    def device(self) -> torch.device:
        return state.device


class _AnyGenerator(type(_TorchGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _TorchGenerator)


class Generator(_TorchGenerator, metaclass=_AnyGenerator):
    """Takes the place of `torch.Generator`."""

    def __new__(cls, device: Any = HOST) -> Any:
        if torch.device(device).type != state.device.type:
            return _TorchGenerator(device)
        generator = _DeviceGenerator(HOST)
        _on_device[private.generator_identity(generator)] = generator
        return generator


def checked_generator(timeline: Timeline, given: torch.Generator | None) -> torch.Generator:
    """The generator that a random op on the device draws from."""
    if given is not None and private.generator_identity(given) not in _on_device:
        raise violation(Rule.MIXING, f"a host generator cannot fill a {state.device} tensor")
    generator = state.generator if given is None else given
    if capture := captures.get(timeline):
        if given is not None and state.rules.default_generator_only:
            raise capture.fail(Rule.GENERATOR, "a graph can draw only from the default generator")
        capture.draws_from(generator)
    return generator
