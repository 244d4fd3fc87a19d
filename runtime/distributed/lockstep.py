"""What keeps the engines of several ranks in step. This one is for a single rank, and does nothing."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from omnihal.platforms import Graph, Platform
from omnihal.platforms.errors import Error
from omnihal.runtime.distributed.ranks import Ranks
from omnihal.runtime.errors import EngineError
from omnihal.runtime.messages import Command, Result

T = TypeVar("T")
Poll = Callable[[float | None], Command | None]
"""Waits that many seconds for a command, or for ever if None."""


class Lockstep:
    """Every rank runs the same engine, so each makes these calls in the same order.

    Whatever may differ between ranks passes through here before the engine acts on it. A `subject` says
    what is being settled, for the error if the ranks turn out to be at different points.
    """

    rank = local_rank = 0
    local_ranks = 1
    """How many ranks share out the devices that this one sees."""

    def connect(self, platform: Platform) -> Ranks:
        return Ranks()

    def disconnect(self) -> None:
        """For an idle device with no graphs."""

    def abandon(self, error: BaseException) -> None:
        """Among several ranks, ends them all at once: tidying up might wait for a peer for ever."""

    def advance(self, slow: bool = False) -> None:
        """Shows that this rank has not stalled. `slow` says that the next sign may be minutes away."""

    def next_command(self, poll: Poll, seconds: float | None) -> Command | None:
        """From rank 0's inbox."""
        return poll(seconds)

    def follow(self, subject: str, value: T) -> T:
        """Rank 0's value. Rank 0 does not wait."""
        return value

    def share(self, subject: str, value: T) -> list[T]:
        """Every rank's value."""
        return [value]

    def together(self, subject: str) -> AbstractContextManager[None]:
        """If the body raises on any rank, it does on all.

        All ranks exchange a message before each collective inside, so work that only some of them do needs
        a block of its own.
        """
        return nullcontext()

    def together_in_step(self, subject: str) -> AbstractContextManager[None]:
        """As `together`, unless the ranks are a pipeline, which that would empty."""
        return self.together(subject)

    def send_back(self, results: object) -> None:
        """From a pipeline's last rank to all the others. It does not wait."""

    def await_sent_back(self) -> Any:
        """The next of those."""

    def confirm_launch(self, ids: Sequence[int], error: Error | None) -> None:
        """Returns only if the launch went alike on every rank."""

    def confirm_results(self, results: Sequence[Result]) -> None:
        """Returns only if every rank has these."""

    def recording(self) -> AbstractContextManager[None]:
        """Inside it collectives are captured, and wait for no peer."""
        return nullcontext()

    def replay(self, name: str, graph: Graph) -> None:
        graph.replay()


SINGLE = Lockstep()


def blame(rank: int, error: Error) -> Error:
    """An error that already names a rank is that rank's."""
    return error if str(error).startswith("rank ") else type(error)(f"rank {rank}: {error}")


def out_of_step(rank: int, how: str, error: Error | str | None = None) -> EngineError:
    """An error explains it better than its effects do."""
    return EngineError(f"rank {rank}: {error}" if error else f"rank {rank} is out of step: {how}")
