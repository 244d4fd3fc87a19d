"""The callable that replays where it can, and otherwise runs eagerly and says why."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from omnihal.platforms.errors import describe
from omnihal.platforms.fallbacks import log
from omnihal.platforms.graphing.python_state import PythonState
from omnihal.platforms.graphing.replay import NotReplayable, Replay
from omnihal.platforms.graphing.trial import tensors_in
from omnihal.platforms.interface import Platform
from omnihal.platforms.registry import platform_of

Result = TypeVar("Result")


class Graphed(Generic[Result]):
    """For one thread at a time. No call records gradients."""

    def __init__(self, function: Callable[..., Result], inputs: Sequence[Any]) -> None:
        self._function, self._warned = function, False
        self._replay: Replay | None = None
        self._obstacle = "its inputs differ from the examples in shape, dtype, device or plain values"
        self.reason: str | None = None
        """Why the latest call ran eagerly, or None if it was replayed. At first, that for the examples."""
        state = PythonState(function, inputs)
        try:
            self._replay = Replay(_platform_with_graphs(inputs), function, inputs)
        except Exception as error:
            state.restore()
            self._obstacle = str(error) if isinstance(error, NotReplayable) else describe(error)
            self._explain()

    def __call__(self, *inputs: Any) -> Result:
        if self._replay is not None and self._replay.fits(inputs):
            self.reason = None
            return self._replay(inputs)
        self._explain()
        with torch.no_grad():
            return self._function(*inputs)

    def _explain(self) -> None:
        self.reason = self._obstacle
        if not self._warned:
            self._warned = True
            name = getattr(self._function, "__name__", type(self._function).__name__)
            log.warning("%s runs eagerly: %s", name, self.reason)


def graphed(function: Callable[..., Result], *inputs: Any) -> Graphed[Result]:
    """`function`, replayed as a graph for inputs like these, if that gives what an eager call does.

    It calls the function up to four times, and undoes what those calls write to tensors. If the function
    cannot be replayed, it also undoes what they change in the Python objects that the function reaches.
    """
    if not callable(function):
        raise TypeError(f"graphed takes a function and then its inputs, not a {type(function).__name__}")
    return Graphed(function, inputs)


def _platform_with_graphs(inputs: Sequence[Any]) -> Platform:
    devices = {tensor.device for tensor in tensors_in(inputs)}
    if len(devices) != 1:
        raise NotReplayable(f"its input tensors must be on one device, and they are on {len(devices)}")
    platform = platform_of(devices.pop())  # A new one, so that the graph shares memory with no other.
    if not platform.info.graphs:
        raise NotReplayable(f"{platform.info.name} has no graphs")
    return platform
