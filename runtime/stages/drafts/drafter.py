"""What the stage asks of a source of drafts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from omnihal.runtime.distributed.lockstep import Lockstep
from omnihal.runtime.execution.step import WarmUp
from omnihal.runtime.stages.autoregressive.sequence import SequenceState
from omnihal.runtime.stages.stage import Batch
from omnihal.runtime.tokens import Ints

_AT_FIRST, _LEARNING, _FORGETTING = 0.8, 0.1, 0.005


class Drafter(Protocol):
    """Its guesses decide only how fast a reply comes, and never what it says."""

    cost: float
    """Of a guess for each sequence, in plain steps."""

    def chances(self, sequence: SequenceState, most: int) -> list[float]:
        """For each guess that it could make: how likely it is right, if those before it are."""

    def prepare(self, counts: Mapping[SequenceState, int], lockstep: Lockstep) -> Batch | None:
        """The device work that must be collected before `guess`, if any is left."""

    def guess(self, sequence: SequenceState) -> list[int]:
        """The ids that may follow the outputs so far."""

    def warm_ups(self) -> Iterator[WarmUp]: ...


class TrackRecord:
    """How often one sequence's guesses come true. A bad record fades, so that guessing is tried again."""

    def __init__(self) -> None:
        self._chance, self._outputs = _AT_FIRST, 0
        self.guess: Sequence[int] = ()
        """For the outputs after those that `chance` last saw."""

    def chance(self, outputs: Sequence[Ints]) -> float:
        if new := len(outputs) - self._outputs:
            if not self.guess:
                self._chance = _AT_FIRST + (self._chance - _AT_FIRST) * (1 - _FORGETTING) ** new
            for id, output in zip(self.guess, outputs[self._outputs :], strict=False):
                is_right = id == output.item(0)
                self._chance += _LEARNING * (is_right - self._chance)
                if not is_right:
                    break
            self._outputs, self.guess = len(outputs), ()
        return self._chance


def ids_from(sequence: SequenceState, start: int, end: int | None = None) -> list[int]:
    """A run of the prompt and the collected outputs."""
    prompt = sequence.request.prompt.inputs[:, 0]
    outputs = sequence.outputs[max(start - len(prompt), 0) : end and max(end - len(prompt), 0)]
    return [*prompt[start:end].tolist(), *(output.item(0) for output in outputs)]
