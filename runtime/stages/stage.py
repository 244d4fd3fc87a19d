"""What the engine asks of a stage, and of the batches that a stage proposes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, Protocol

from numpy.typing import NDArray

from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.messages import Result

Downloads = list[list[NDArray[Any]]]
"""What `StagingBuffers.collect` gives: for each request, its part of each output."""


class Need(Enum):
    """How a batch ranks among the candidates of a step."""

    NOW = auto()
    """A listener's first output is this batch's result."""
    FIRST = auto()
    """It is on the way to a request's first output."""
    USUAL = auto()
    LATER = auto()
    """It would be larger, and so cheaper for each request, after a few more steps of others."""
    LENGTHY = auto()
    """It takes as long as many other batches."""


class Batch(ABC):
    """Device work that a stage could launch now. Of a step's candidates, all but one are dropped."""

    ids: Sequence[int]
    """Its requests, which all fail if its launch does."""
    need = Need.USUAL
    hurry = False
    """Its result starts work that a listener awaits, so nothing should be queued behind it."""
    awaits_earlier = False
    """Known after `launch`: every earlier batch must be collected before `finish`."""

    @abstractmethod
    def launch(self, staging: StagingBuffers) -> None:
        """Queues device work, and does not wait for it."""

    @abstractmethod
    def finish(self, staging: StagingBuffers) -> None:
        """Queues the rest, and seals the staging buffers."""

    @abstractmethod
    def resolve(self, downloads: Downloads) -> Sequence[Result]:
        """Called once the device has completed the batch."""


class Stage(Protocol):
    def schedule(self) -> Sequence[Batch]:
        """Its candidate batches. They are given the slots and pages that they need, and keep them."""

    def remove(self, id: int) -> None:
        """Forgets a request, if it knows it."""

    @property
    def is_empty(self) -> bool:
        """It holds no request, slot or page."""
