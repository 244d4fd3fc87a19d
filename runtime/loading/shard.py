"""The part of a tensor that one rank holds."""

from typing import NamedTuple

from omnihal.runtime.distributed.ranks import Group


class Shard(NamedTuple):
    axis: int
    start: int
    stop: int

    @staticmethod
    def even(shards: Group, axis: int, length: int, unit: int = 1) -> "Shard | None":
        """An equal share, in whole units. Where there are fewer units than ranks, neighbours hold the same.

        None is the whole tensor.
        """
        pieces = min(shards.size, length // unit)
        assert shards.size % pieces == 0 and length % (pieces * unit) == 0, "check_split refuses this"
        width, piece = length // pieces, shards.rank * pieces // shards.size
        return Shard(axis, piece * width, (piece + 1) * width) if pieces > 1 else None

    @property
    def slices(self) -> tuple[slice, ...]:
        return (slice(None),) * self.axis + (slice(self.start, self.stop),)
