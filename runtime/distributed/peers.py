"""The lockstep of several ranks, each in a process of its own.

A *meeting* is one exchange of messages between rank 0 and each of the others, so no decision touches the
device. Collectives are tallied, and the tallies must agree at every meeting.

Inside `together` a meeting comes before each collective, so no rank enters one that a failed peer will
never join. A rank at the block's end attends those meetings until the others get there too.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

from torch import Tensor

from omnihal.platforms import Graph, Platform
from omnihal.platforms.collectives import Communicator, World
from omnihal.platforms.errors import Error, describe
from omnihal.platforms.rendezvous import Rendezvous
from omnihal.runtime.distributed.encoding import decode, encode
from omnihal.runtime.distributed.layout import Grouping, partition
from omnihal.runtime.distributed.lockstep import Lockstep, Poll, blame, out_of_step
from omnihal.runtime.distributed.rank_status import HASH_BITS, RankStatus, State
from omnihal.runtime.distributed.ranks import Group, PipelineStage, Ranks
from omnihal.runtime.errors import EngineError, InvalidRequest, as_error
from omnihal.runtime.messages import Command, Failure, Fault, Output, Result
from omnihal.runtime.settings import Settings

T = TypeVar("T")

_COLLECTIVE = "a collective"


@dataclass(frozen=True)
class Seat:
    """Which rank a process is, and where it finds the others."""

    rank: int
    local_rank: int
    local_ranks: int
    rendezvous: Rendezvous


class _PeerFailed(Exception):
    """Takes a rank to the end of the `together` block in which another has failed."""


class _Note(NamedTuple):
    """What one rank brings to a meeting."""

    subject: str
    value: Any
    tallies: tuple[int, ...]
    trail: int
    depth: int
    """How many `together` blocks the rank is in."""
    error: Error | None = None


@dataclass(frozen=True, kw_only=True)
class _Group(Group):
    communicator: Communicator
    perform: Callable[[int, Callable[[], None]], None]

    def sum(self, x: Tensor) -> Tensor:
        self.perform(2 * x.nbytes, lambda: self.communicator.sum(x))
        return x

    def gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self.size, *x.shape)
        self.perform(2 * x.nbytes + 1, lambda: self.communicator.gather(gathered, x))
        return gathered

    def broadcast(self, x: Tensor) -> Tensor:
        self.perform(2 * x.nbytes, lambda: self.communicator.broadcast(x))
        return x


class Peers(Lockstep):
    def __init__(
        self, seat: Seat, settings: Settings, status: RankStatus, stop: Callable[[Fault], NoReturn]
    ) -> None:
        """Returns once every rank has come."""
        self.rank, self.local_rank, self.local_ranks = seat.rank, seat.local_rank, seat.local_ranks
        self._settings, self._size, self._status, self._stop = settings, settings.ranks, status, stop
        self._partitions = {grouping: partition(settings, grouping) for grouping in Grouping}
        self._recording = False
        self._depth = 0
        self._trail = 0
        """A hash of the launches and results that no meeting has compared."""
        self._enter(State.WAITING)
        try:
            self._world = World(seat.rendezvous, self.rank, self._size)
        except Exception as error:
            self._echo(f"it cannot join the other ranks: {describe(error)}")

    def check_same(self, facts: Mapping[str, object]) -> None:
        """Raises unless each has the same value on every rank."""
        first, *others = self.share("the settings", facts)
        for rank, theirs in enumerate(others, 1):
            if name := next((name for name in first if theirs.get(name) != first[name]), None):
                self._stop(
                    Fault(InvalidRequest(f"rank {rank} differs from rank 0 in {name}; give all the same"))
                )

    def connect(self, platform: Platform) -> Ranks:
        self._world.join_devices(platform)
        tensor, branches, *pairs = (self._group(platform, grouping) for grouping in Grouping)
        settings = self._settings
        index = self.rank // settings.shards % settings.pipeline_parallel
        before, after = pairs[(index - 1) % 2], pairs[index % 2]
        stage = PipelineStage(index, settings.pipeline_parallel, settings.pipeline_layers, before, after)
        return Ranks(tensor, branches, stage)

    def disconnect(self) -> None:
        self.share("the end", None)
        self._world.leave()

    def abandon(self, error: BaseException) -> NoReturn:
        self._stop(Fault(blame(self.rank, as_error(error))))

    def advance(self, slow: bool = False) -> None:
        self._enter(State.SLOW if slow else State.WORKING)

    def next_command(self, poll: Poll, seconds: float | None) -> Command | None:
        command = None
        if seconds is None:  # An idle rank holds no photo or KV that it has sent.
            with self._waiting(), suppress(RuntimeError):  # The next message names a peer that has gone.
                self._world.flush()
        if self.rank == 0:
            self._enter(State.IDLE if seconds is None else State.WORKING)
            command = poll(seconds)
            self._enter(State.WORKING)
            self._status.commands += command is not None
        return self.follow("the next command", command)

    def follow(self, subject: str, value: T) -> T:
        with self._meeting():
            if self.rank == 0:
                self._announce([self._note(subject, value)])
                return value
            note = self._receive(0)[0]
        if note.subject != subject:
            self._out_of_step(0, f"it is at {note.subject}, and rank {self.rank} at {subject}")
        if note.trail != self._trail:
            self._out_of_step(self.rank, "it differs from rank 0 in a launch, or in the results of a step")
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
        self._confirm(self._note("the results of a step", results_hash(results), error))

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._recording = True
        try:
            yield
        finally:
            self._recording = False

    def replay(self, name: str, graph: Graph) -> None:
        self._perform(list(Grouping), zlib.crc32(name.encode()), graph.replay)

    def _enter(self, state: State) -> None:
        self._status.state = state
        self._status.ticks += 1

    def _group(self, platform: Platform, grouping: Grouping) -> Group:
        if not (joined := self._world.split(platform, self._partitions[grouping])):
            return Group()
        return _Group(
            joined.rank,
            joined.size,
            communicator=joined,
            perform=lambda size, collective: self._perform([grouping], size, collective),
        )

    def _perform(self, groupings: Sequence[Grouping], size: int, collective: Callable[[], None]) -> None:
        if self._recording:
            collective()
            return
        if self._depth:
            self._meet_before_collective((size, *groupings))
        tallies = list(self._status.tallies)
        for each in groupings:
            count = (tallies[each] >> HASH_BITS) + 1
            tallies[each] = count << HASH_BITS | hash((tallies[each], size)) % (1 << HASH_BITS)
        self._status.tallies = tuple(tallies)
        self._enter(State.WAITING)
        try:
            collective()
        except Exception as error:
            self._echo(f"a collective failed: {describe(error)}")
        self._enter(State.WORKING)

    def _meet_before_collective(self, gist: tuple[int, ...]) -> None:
        """A library may answer unequal sizes by crashing or hanging. `gist` is a size and groupings."""
        notes = self._meet(self._note(_COLLECTIVE, gist))
        for mate in (m for each in gist[1:] for m in self._mates(Grouping(each))):
            if notes[mate].subject == _COLLECTIVE and notes[mate].value != gist:
                self._out_of_step(mate, f"its collectives differ from those of rank {self.rank}")

    def _mates(self, grouping: Grouping) -> Sequence[int]:
        return next((group for group in self._partitions[grouping] if self.rank in group), ())

    def _note(self, subject: str, value: object, error: Error | None = None) -> _Note:
        return _Note(subject, value, self._status.tallies, self._trail, self._depth, error)

    def _meeting(self, error: Error | None = None) -> AbstractContextManager[None]:
        self._status.error = str(error) if error else None
        self._status.meetings += 1
        return self._waiting()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._enter(State.WAITING)
        yield
        self._enter(State.WORKING)

    def _send(self, message: object, ranks: Iterable[int], channel: int = 0) -> None:
        data = encode(message)
        for rank in ranks:
            try:
                self._world.send(data, rank, channel)
            except RuntimeError:
                self._echo(f"it has lost touch with rank {rank}")

    def _receive(self, rank: int, channel: int = 0) -> Any:
        try:
            return decode(self._world.receive(rank, channel))
        except RuntimeError:
            self._echo(f"it has lost touch with rank {rank}")

    def _echo(self, how: str) -> NoReturn:
        self._stop(Fault(blame(self.rank, EngineError(how)), echo=True))

    def _announce(self, notes: list[_Note]) -> None:
        self._send(notes, range(1, self._size))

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
        with self._meeting(mine.error):
            if self.rank:
                self._send(mine, [0])
                notes: list[_Note] = self._receive(0)
                if len(notes) < self._size:  # It is a decision, for `follow`.
                    self._out_of_step(self.rank, f"it is at {mine.subject}", mine.error)
                return notes
            notes = [mine, *map(self._receive, range(1, self._size))]
            self._check_level(notes)
            self._announce(notes)
        return notes

    def _check_level(self, notes: Sequence[_Note]) -> None:
        first, *_ = outermost = _outermost(notes)
        failed = any(note.error for note in outermost)
        for rank, note in enumerate(notes):
            on_its_way = note.depth > first.depth and (failed or note.subject == _COLLECTIVE)
            if not on_its_way and (note.subject, note.depth) != (first.subject, first.depth):
                self._disagree(notes, rank, f"it is at {note.subject}, and another at {first.subject}")
        for each, parts in self._partitions.items():
            for part in parts:
                (least, behind), *_, (most, ahead) = sorted(2 * [(notes[r].tallies[each], r) for r in part])
                if least >> HASH_BITS < most >> HASH_BITS:
                    self._disagree(notes, behind, f"it skipped a collective of rank {ahead}")
                if least != most:
                    self._disagree(notes, behind, f"its collectives differ from those of rank {ahead}")

    def _confirm(self, mine: _Note) -> None:
        notes = self._meet(mine)
        for rank, note in enumerate(notes):
            if note.value != notes[0].value:
                self._disagree(notes, rank, f"it differs from rank 0 in {mine.subject}")

    def _disagree(self, notes: Sequence[_Note], rank: int, how: str) -> NoReturn:
        failed = next((each for each, note in enumerate(notes) if note.error), rank)
        self._out_of_step(failed, how, notes[failed].error)

    def _out_of_step(self, rank: int, how: str, error: Error | None = None) -> NoReturn:
        self._stop(Fault(out_of_step(rank, how, error)))


def _outermost(notes: Sequence[_Note]) -> list[_Note]:
    least = min(note.depth for note in notes)
    return [note for note in notes if note.depth == least]


def results_hash(results: Sequence[Result], start: int = 0) -> int:
    """Of what the engine's next steps depend on."""
    gists = [
        (each.id, each.ids.tobytes(), each.finish_reason)
        if isinstance(each, Output)
        else (each.id, type(each))
        for each in results
    ]
    return zlib.crc32(repr(gists).encode(), start)
