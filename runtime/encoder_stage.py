"""Turns media into what a prompt is built from. Sizes vary with the media, so it runs with no graph."""

from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from omnihal.runtime.messages import Encoded, Result
from omnihal.runtime.pipeline import Encoder
from omnihal.runtime.snapshot_ring import Lease, Place, StepOutput
from omnihal.runtime.stage import Offer, Resolve
from omnihal.runtime.step_inputs import Arrays


class EncoderStage:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._waiting: dict[int, Arrays] = {}

    def add(self, id: int, inputs: Arrays) -> None:
        self._waiting[id] = inputs

    def remove(self, id: int) -> None:
        self._waiting.pop(id, None)

    def offers(self) -> list[Offer]:
        id = next(iter(self._waiting), None)
        return [] if id is None else [Offer([id], partial(self._launch, id), first=True, hurry=True)]

    def warm_up(self, lease: Lease) -> None:
        self._encode(lease, self._encoder.example)

    def _launch(self, id: int, lease: Lease) -> Resolve:
        outputs = self._encode(lease, self._waiting.pop(id))
        lease.seal([StepOutput(tensor[None], "request") for tensor in outputs.values()], [Place(0)])
        return partial(self._resolve, id, list(outputs))

    def _encode(self, lease: Lease, inputs: Arrays) -> dict[str, torch.Tensor]:
        return self._encoder.encode({name: lease.send(array) for name, array in inputs.items()})

    def _resolve(self, id: int, names: list[str], results: list[list[NDArray[Any]]]) -> list[Result]:
        return [Encoded(id, dict(zip(names, results[0], strict=True)))]
