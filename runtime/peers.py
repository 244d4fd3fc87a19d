"""The lockstep of several ranks, each in a process of its own.

Rank 0 has a socket pair to each of the others, so no decision touches the device. A *meeting* is one
exchange over them. Collectives are tallied, and the tallies must agree at every meeting.

Inside `together` a meeting comes before each collective, so no rank enters one that a failed peer will
never join. A rank at the block's end attends those meetings until the others get there too.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from torch import Tensor

from omnihal.platforms import Graph, Platform, collectives
from omnihal.platforms.errors import Error, describe
from omnihal.runtime.board import COLLECTIVES, COMMANDS, MEETINGS, STATE, TICKS, Board, State
from omnihal.runtime.errors import EngineError, as_error
from omnihal.runtime.inbox import Inbox
from omnihal.runtime.lockstep import Lockstep, blame
from omnihal.runtime.messages import Command, Failure, Fault, Output, Result
from omnihal.runtime.ranks import Group, Ranks
from omnihal.runtime.settings import Settings

T = TypeVar("T")

_LOOK_SECONDS = 0.1
"""How often a rank that waits at a meeting looks whether a peer is stuck in a collective."""
_HASH_BITS = 20
"""A tally is the number of collectives, followed by this many bits of a hash of their sizes."""
_COLLECTIVE = "a collective"


class _PeerFailed(Exception):
    """Takes a rank to the end of the `together` block in which another has failed."""


class _Note(NamedTuple):
    """What one rank brings to a meeting."""

    subject: str
    value: Any
    tallies: list[int]
    depth: int
    """How many `together` blocks the rank is in."""
    error: Error | None = None


@dataclass(frozen=True, kw_only=True)
class _Group(Group):
    communicator: collectives.Communicator
    perform: Callable[[int, Callable[[], None]], None]

    def sum(self, x: Tensor) -> Tensor:
        self.perform(2 * x.nbytes, lambda: self.communicator.sum(x))
        return x

    def gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self.size, *x.shape)
        self.perform(2 * x.nbytes + 1, lambda: self.communicator.gather(gathered, x))
        return gathered


class Peers(Lockstep):
    def __init__(
        self,
        rank: int,
        settings: Settings,
        folder: Path,
        links: Sequence[Connection],
        stop: Callable[[Fault], NoReturn],
    ) -> None:
        """`links` lead from rank 0 to each other rank, or from another to rank 0."""
        self.rank, self._size = rank, settings.ranks
        self._folder, self._links, self._stop = folder, links, stop
        self._rows = Board(folder, self._size).rows
        self._row = self._rows[rank]
        everyone, shards = range(self._size), settings.tensor_parallel
        self._partitions = {
            COLLECTIVES: [everyone[first : first + shards] for first in everyone[::shards]],
            COLLECTIVES + 1: [everyone[first::shards] for first in range(shards)],
        }
        """The tensor groups and the branch groups, each under its tally's word."""
        self._mates = {
            word: [mate for part in parts if rank in part for mate in part if mate != rank]
            for word, parts in self._partitions.items()
        }
        self._recording = False
        self._depth = 0

    def connect(self, platform: Platform) -> Ranks:
        collectives.join(platform, self.rank, self._size, self._folder / "store")
        return Ranks(*(self._group(platform, word) for word in self._partitions))

    def disconnect(self) -> None:
        self.share("the end", None)
        collectives.leave()

    def abandon(self, error: BaseException) -> NoReturn:
        self._stop(Fault(blame(self.rank, as_error(error))))

    def advance(self, slow: bool = False) -> None:
        self._enter(State.SLOW if slow else State.WORKING)

    def next_command(self, inbox: Inbox, seconds: float | None) -> Command | None:
        command = None
        if self.rank == 0:
            self._enter(State.IDLE if seconds is None else State.WORKING)
            command = inbox.poll(seconds)
            self._enter(State.WORKING)
            self._row[COMMANDS] += command is not None
        return self.follow("the next command", command)

    def follow(self, subject: str, value: T) -> T:
        with self._meeting():
            if self.rank == 0:
                self._announce([self._note(subject, value)])
                return value
            note = self._links[0].recv()[0]
        if note.subject != subject:
            self._out_of_step(0, f"it is at {note.subject}, and rank {self.rank} at {subject}")
        return note.value  # type: ignore[no-any-return]

    def share(self, subject: str, value: T) -> list[T]:
        return [note.value for note in self._meet(self._note(subject, value))]

    @contextmanager
    def together(self, subject: str) -> Iterator[None]:
        error = None
        self._depth += 1
        try:
            yield
        except _PeerFailed:
            pass
        except Exception as raised:
            error = as_error(raised)
        self._depth -= 1
        errors = [note.error for note in self._meet(self._note(subject, None, error))]
        if error and all(errors):
            raise error
        for rank, each in enumerate(errors):
            if each:
                raise blame(rank, each)

    def confirm_launch(self, ids: Sequence[int], error: Error | None) -> None:
        self._confirm(self._note("a launch", (list(ids), type(error).__name__), error))

    def confirm_results(self, results: Sequence[Result]) -> None:
        error = next((result.error for result in results if isinstance(result, Failure)), None)
        self._confirm(self._note("the results of a step", [_gist(result) for result in results], error))

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._recording = True
        try:
            yield
        finally:
            self._recording = False

    def replay(self, name: str, graph: Graph) -> None:
        self._perform(list(self._partitions), zlib.crc32(name.encode()), graph.replay)

    def _enter(self, state: State) -> None:
        self._row[STATE] = state
        self._row[TICKS] += 1

    def _group(self, platform: Platform, word: int) -> Group:
        if not self._mates[word]:
            return Group()
        joined = collectives.split(platform, self._partitions[word])
        return _Group(
            joined.rank,
            joined.size,
            communicator=joined,
            perform=lambda size, collective: self._perform([word], size, collective),
        )

    def _perform(self, words: Sequence[int], size: int, collective: Callable[[], None]) -> None:
        if self._recording:
            collective()
            return
        if self._depth:
            self._meet(self._note(_COLLECTIVE, None))
        for word in words:
            count = (self._row[word] >> _HASH_BITS) + 1
            tally = self._row[word] = count << _HASH_BITS | hash((self._row[word], size)) % (1 << _HASH_BITS)
            for mate in self._mates[word]:  # A library may answer unequal sizes by crashing, or hanging.
                if (theirs := self._rows[mate][word]) != tally and theirs >> _HASH_BITS == count:
                    self._out_of_step(mate, f"its collectives differ from those of rank {self.rank}")
        self._enter(State.WAITING)
        try:
            collective()
        except Exception as error:
            self._stop(Fault(blame(self.rank, EngineError(f"a collective failed: {describe(error)}")), True))
        self._enter(State.WORKING)

    def _note(self, subject: str, value: object, error: Error | None = None) -> _Note:
        return _Note(subject, value, self._row.tolist(), self._depth, error)

    @contextmanager
    def _meeting(self) -> Iterator[None]:
        self._row[MEETINGS] += 1
        self._enter(State.WAITING)
        try:
            yield
        except (EOFError, OSError):
            self._stop(Fault(blame(self.rank, EngineError("it has lost touch with another rank")), True))
        self._enter(State.WORKING)

    def _announce(self, notes: list[_Note]) -> None:
        for link in self._links:
            link.send(notes)

    def _meet(self, mine: _Note) -> list[_Note]:
        while True:
            notes = self._exchange(mine)
            outermost = _outermost(notes)
            if mine.depth == outermost[0].depth and len(outermost) < len(notes):
                continue
            if mine.depth > outermost[0].depth and any(note.error for note in outermost):
                raise _PeerFailed
            return notes

    def _exchange(self, mine: _Note) -> list[_Note]:
        with self._meeting():
            if self.rank:
                self._links[0].send(mine)
                notes: list[_Note] = self._receive(self._links[0], mine)
                if len(notes) < self._size:  # It is a decision, for `follow`.
                    self._out_of_step(self.rank, f"it is at {mine.subject}", mine.error)
                return notes
            notes = [mine, *(self._receive(link, mine) for link in self._links)]
            self._check_level(notes)
            self._announce(notes)
        return notes

    def _receive(self, link: Connection, mine: _Note) -> Any:
        while not link.poll(_LOOK_SECONDS):
            for word, mates in self._mates.items():
                for mate in mates:  # The tally is read first, so it is from before the meeting.
                    ahead = self._rows[mate][word] >> _HASH_BITS > self._row[word] >> _HASH_BITS
                    if ahead and self._rows[mate][MEETINGS] < self._row[MEETINGS]:
                        self._out_of_step(self.rank, f"it skipped a collective of rank {mate}", mine.error)
        return link.recv()

    def _check_level(self, notes: Sequence[_Note]) -> None:
        first, *_ = outermost = _outermost(notes)
        failed = any(note.error for note in outermost)
        for rank, note in enumerate(notes):
            on_its_way = note.depth > first.depth and (failed or note.subject == _COLLECTIVE)
            if not on_its_way and (note.subject, note.depth) != (first.subject, first.depth):
                self._disagree(notes, rank, f"it is at {note.subject}, and another at {first.subject}")
        for word, parts in self._partitions.items():
            for part in parts:
                (least, behind), *_, (most, ahead) = sorted(2 * [(notes[r].tallies[word], r) for r in part])
                if least >> _HASH_BITS < most >> _HASH_BITS:
                    self._disagree(notes, behind, f"it skipped a collective of rank {ahead}")
                if least != most:
                    self._disagree(notes, behind, f"its collectives differ from those of rank {ahead}")

    def _confirm(self, mine: _Note) -> None:
        notes = self._meet(mine)
        for rank, note in enumerate(notes):
            if note.value != notes[0].value:
                self._disagree(notes, rank, f"it differs from rank 0 in {mine.subject}")

    def _disagree(self, notes: Sequence[_Note], rank: int, how: str) -> NoReturn:
        """An error explains it better than its effects do."""
        failed = next((each for each, note in enumerate(notes) if note.error), rank)
        self._out_of_step(failed, how, notes[failed].error)

    def _out_of_step(self, rank: int, how: str, error: Error | None = None) -> NoReturn:
        self._stop(
            Fault(EngineError(f"rank {rank}: {error}" if error else f"rank {rank} is out of step: {how}"))
        )


def _outermost(notes: Sequence[_Note]) -> list[_Note]:
    least = min(note.depth for note in notes)
    return [note for note in notes if note.depth == least]


def _gist(result: Result) -> tuple[object, ...]:
    """What the engine's next steps depend on."""
    if isinstance(result, Output):
        return result.id, result.ids.tobytes(), result.finish_reason
    return result.id, type(result).__name__
