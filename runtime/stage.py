"""What the engine's stages share: how they offer work, and how a step of theirs runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from numpy.typing import NDArray

from omnihal.runtime.graph_registry import GraphRegistry, Run
from omnihal.runtime.messages import Result
from omnihal.runtime.snapshot_ring import Lease
from omnihal.runtime.step_inputs import Arrays, StepInputs, Tensors

Item = TypeVar("Item")
Resolve = Callable[[list[list[NDArray[Any]]]], Sequence[Result]]
"""Takes what `Lease.collect` gives."""


@dataclass(frozen=True)
class Offer:
    """A launch that a stage could make now."""

    ids: Sequence[int]
    launch: Callable[[Lease], "Resolve | Offer"]
    """Queues the device work and seals the lease.

    Or it queues a part, and offers the rest. That gets the same lease, once every earlier launch is resolved.
    """
    first: bool = False
    """A request awaits this for its first output."""
    hurry: bool = False
    """Its result starts work that a listener awaits, so nothing should be queued behind it."""
    lengthy: bool = False
    """It takes as long as many other launches."""


@dataclass(frozen=True)
class Step(Generic[Item]):
    """Device work at one bucket's sizes."""

    name: str
    inputs: Callable[[Sequence[Item]], Arrays]
    """The same shapes for any items. With none, every row is padding."""
    work: Callable[[Tensors], Any]
    worth_a_graph: bool = True


class StepRunner:
    def __init__(self, graphs: GraphRegistry, inputs: StepInputs) -> None:
        self._graphs, self._inputs = graphs, inputs

    def run(self, lease: Lease, step: Step[Item], items: Sequence[Item]) -> Run:
        """With no items it is a warm-up, which touches only the spare slot."""
        if step.worth_a_graph and self._graphs.wants(step.name):
            blank = self._inputs.load(lease, step.inputs(()))
            self._graphs.capture(step.name, lambda: step.work(blank()))
        tensors = self._inputs.load(lease, step.inputs(items))
        return self._graphs.run(step.name, lambda: step.work(tensors()))


class Graphed(Protocol):
    runner: StepRunner

    def all_steps(self) -> Iterator[Step[Any]]:
        """Those that warm-up runs."""
