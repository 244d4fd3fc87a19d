"""What keeps the engines of several ranks in step. This one is for a single rank, and does nothing."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from omnihal.platforms import Graph, Platform
from omnihal.platforms.errors import Error
from omnihal.runtime.inbox import Inbox
from omnihal.runtime.messages import Command, Result
from omnihal.runtime.ranks import Ranks

T = TypeVar("T")


class Lockstep:
    """Every rank runs the same engine, so each makes these calls in the same order.

    Whatever may differ between ranks passes through here before the engine acts on it. A `subject` says
    what is being settled, for the error if the ranks turn out to be at different points.
    """

    rank = 0

    def connect(self, platform: Platform) -> Ranks:
        return Ranks()

    def disconnect(self) -> None:
        """For an idle device with no graphs."""

    def abandon(self, error: BaseException) -> None:
        """Among several ranks, ends them all at once: tidying up might wait for a peer for ever."""

    def advance(self, slow: bool = False) -> None:
        """Shows that this rank has not stalled. `slow` says that the next sign may be minutes away."""

    def next_command(self, inbox: Inbox, seconds: float | None) -> Command | None:
        """From rank 0's inbox."""
        return inbox.poll(seconds)

    def follow(self, subject: str, value: T) -> T:
        """Rank 0's value. Rank 0 does not wait."""
        return value

    def share(self, subject: str, value: T) -> list[T]:
        """Every rank's value."""
        return [value]

    def together(self, subject: str) -> AbstractContextManager[None]:
        """If the body raises on any rank, it does on all.

        Each collective inside costs a meeting of all ranks, so work that only some do needs its own block.
        """
        return nullcontext()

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
    return type(error)(f"rank {rank}: {error}")
