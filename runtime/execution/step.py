"""A step: device work at fixed sizes, replayed as a graph where the platform has them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from omnihal.runtime.execution.graph_registry import GraphRegistry, Run
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.execution.step_inputs import Arrays, StepInputs, Tensors

Item = TypeVar("Item")
WarmUp = Callable[[StagingBuffers], object]
"""A piece of a warm-up. It touches no request's state."""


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

    def run(self, staging: StagingBuffers, step: Step[Item], items: Sequence[Item]) -> Run:
        """With no items it is a warm-up, which touches only the spare slot."""
        if step.worth_a_graph and self._graphs.wants(step.name):
            blank = self._inputs.load(staging, step.inputs(()))
            self._graphs.capture(step.name, lambda: step.work(blank()))
        tensors = self._inputs.load(staging, step.inputs(items))
        return self._graphs.run(step.name, lambda: step.work(tensors()))

    def warm_ups(self, steps: Iterable[Step[Any]]) -> Iterator[WarmUp]:
        return (partial(self.run, step=step, items=()) for step in steps)
