"""Leads the official code along omnihal's choices, and notes at each what it would have chosen."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ci.compare.side import Arrays


class Follower:
    """A logits processor for transformers. It comes last, so it sees the penalties and the bans.

    Two greedy runs have nothing in common after their first near tie. Led like this, they share every
    context, so that each later choice, and the waveform, can still be compared.
    """

    def __init__(self, ours: Arrays | None) -> None:
        """With nothing to follow, the official code goes its own way."""
        self._choices = ours["choices"].tolist() if ours else []
        self._likeliest = ours["likeliest"].tolist() if ours else []
        self._own: list[int] = []
        self._margins: list[float] = []
        self._logprobs: list[list[float]] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if len(self._own) >= len(self._choices):
            return scores
        choice, row = self._choices[len(self._own)], scores[0].float().cpu()
        self._own.append(int(row.argmax()))
        self._margins.append(float(row.max() - row[choice]))
        forced = torch.full_like(scores, -torch.inf)
        forced[0, choice] = 0
        return forced

    @contextmanager
    def reading(self, head: nn.Module) -> Iterator[None]:
        """Notes the head's own logprobs, for the ids that omnihal found likeliest."""

        def read(module: nn.Module, inputs: Any, logits: Tensor) -> None:
            if (step := len(self._logprobs)) < len(self._likeliest):
                self._logprobs.append(
                    logits[0, -1].float().cpu().log_softmax(-1)[self._likeliest[step]].tolist()
                )

        with head.register_forward_hook(read):
            yield

    @property
    def notes(self) -> dict[str, Any]:
        return {"choices": self._own, "margins": self._margins, "logprobs": self._logprobs}
