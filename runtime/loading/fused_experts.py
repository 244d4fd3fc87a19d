"""Reads experts that transformers 5 saved as two tensors a layer, under the hub's names for each one."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from omnihal.runtime.loading.shard import Shard
from omnihal.runtime.loading.tensor_file import copy_to
from omnihal.runtime.loading.weights import TensorSource, Weights


def one_by_one(weights: Weights, count: int, width: int, inner: int) -> Weights:
    """`weights`, with `N.gate_proj.weight`, `N.up_proj.weight` and `N.down_proj.weight` in either layout."""
    gate_up, down = f"{weights.prefix}gate_up_proj", f"{weights.prefix}down_proj"
    if gate_up not in (weights.source.shapes or ()):
        return weights
    fused = {"gate_up_proj": (count, 2 * inner, width), "down_proj": (count, width, inner)}
    for name, shape in fused.items():
        weights.take(name, *shape, shard=Shard(0, 0, 1))  # Checks its shape, and accounts for it.
    parts = {"gate": (gate_up, 0, inner, width), "up": (gate_up, inner, inner, width)}
    places = {
        f"{weights.prefix}{id}.{part}_proj.weight": (stored, id, first, (rows, columns))
        for id in range(count)
        for part, (stored, first, rows, columns) in (parts | {"down": (down, 0, width, inner)}).items()
    }
    return replace(weights, source=_Unfused(weights.source, places))


class _Unfused:
    def __init__(
        self, source: TensorSource, places: Mapping[str, tuple[str, int, int, tuple[int, int]]]
    ) -> None:
        """`places` has each matrix's fused tensor, expert, first row and shape."""
        self._source, self._places = source, places
        self.shapes: Mapping[str, tuple[int, ...]] | None = {name: at[-1] for name, at in places.items()}

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, shard: Shard | None
    ) -> Tensor:
        stored, id, first, (rows, _) = self._places[name]
        whole = (self._source.shapes or {})[stored]
        expert = self._source.read(stored, whole, dtype, torch.device("cpu"), Shard(0, id, id + 1))[0]
        matrix = expert[first : first + rows]
        return copy_to(matrix if shard is None else matrix[shard.slices], dtype, device)

    def equal(self, first: str, second: str) -> bool:
        return first == second
