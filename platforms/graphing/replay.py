"""A function's graph, with the buffers through which it takes inputs and gives results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from omnihal.platforms.graphing.trial import Trial, on_host, storage_of, tensors_in
from omnihal.platforms.interface import Platform

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)


class NotReplayable(Exception):
    """Its text says why a graph cannot stand for the function."""


class Replay:
    """Built only if it gives what eager calls do. The function's tensors are left as they were."""

    def __init__(self, platform: Platform, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self._platform = platform
        with platform.execution_mode():
            trial, expected = _steady_trial(platform.device, function, inputs)
            self._lasting = list(trial.lasting.values())
            written = set(map(storage_of, trial.written))
            self._changed = [at for at, x in enumerate(tensors_in(inputs)) if storage_of(x) in written]
            self._signature = self._signature_of(inputs)
            copies = tree_map_only(Tensor, Tensor.clone, inputs)
            self._buffers = tensors_in(copies)
            with trial.undoing(), platform.capture() as self._graph:
                self._result = function(*copies)
            for _ in range(2):  # The second shows whether a replay leaves something that the next one reads.
                with trial.undoing():
                    actual = on_host((self(inputs), trial.written))
                if not _agree(actual, expected):
                    self._graph.release()
                    raise NotReplayable("its graph gives other results than an eager call")

    def fits(self, inputs: Sequence[Any]) -> bool:
        return self._signature_of(inputs) == self._signature

    def __call__(self, inputs: Sequence[Any]) -> Any:
        given = tensors_in(inputs)
        with self._platform.execution_mode():
            for buffer, tensor in zip(self._buffers, given, strict=True):
                buffer.copy_(tensor)
            self._graph.replay()
            for at in self._changed:
                given[at].copy_(self._buffers[at])
        return tree_map_only(Tensor, Tensor.clone, self._result)  # The next replay overwrites the originals.

    def _signature_of(self, inputs: Sequence[Any]) -> object:
        leaves, structure = tree_flatten(inputs)
        # Each input has a buffer of its own, so a write to one would not show in another that shares memory.
        storages = list(map(storage_of, tensors_in(leaves))) if self._changed else []
        shared = [storages.count(storages[at]) for at in self._changed if at < len(storages)]
        return structure, list(map(_kind, leaves)), shared


def _steady_trial(
    device: torch.device, function: Callable[..., Any], inputs: Sequence[Any]
) -> tuple[Trial, Any]:
    """The last of three eager calls, and its outcome. The first may set things up."""
    for leaf in tree_leaves(inputs):
        if type(leaf).__hash__ is None:
            raise NotReplayable(f"a graph would not see changes to an input of type {type(leaf).__name__}")
    first, second, last = Trial(device), Trial(device), Trial(device)
    for trial in (first, second, last):
        outcome = trial.run(function, inputs)
    if last.obstacle:
        raise NotReplayable(last.obstacle)
    if second.ops != last.ops:
        raise NotReplayable("its ops differ from call to call; keep state in tensors that change in place")
    if not set(map(storage_of, last.written)) <= first.lasting.keys():
        raise NotReplayable("its first call makes the tensors that it changes; call it once before graphed")
    return last, outcome


def _kind(value: object) -> object:
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else (type(value), value)


def _agree(actual: object, expected: object) -> bool:
    (ours, structure), (theirs, wanted) = tree_flatten(actual), tree_flatten(expected)
    return structure == wanted and all(map(_same, ours, theirs))


def _same(actual: object, expected: object) -> bool:
    """Tensors may differ by rounding, since some kernels add in no fixed order."""
    if not isinstance(expected, Tensor):
        return actual is expected or (isinstance(expected, _PLAIN) and actual == expected)
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except AssertionError:
        return False
    return True
