"""The ranks that share one model, as its layers and stages see them."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Group:
    """Ranks that work on one thing together. This one is a single rank."""

    rank: int = 0
    size: int = 1

    def sum(self, x: Tensor) -> Tensor:
        """The sum of every rank's contiguous `x`, which it may overwrite. The host does not wait."""
        return x

    def gather(self, x: Tensor) -> Tensor:
        """[size, *x.shape]: every rank's contiguous `x`, in order. The host does not wait."""
        return x[None]

    def broadcast(self, x: Tensor) -> Tensor:
        """The first rank's contiguous `x`, which overwrites the others'. The host does not wait."""
        return x


@dataclass(frozen=True)
class PipelineStage:
    """A rank's place in a pipeline. This one is the whole of it."""

    index: int = 0
    count: int = 1
    lengths: tuple[int, ...] | None = None
    """Each stage's number of layers, if the user has chosen them."""
    before: Group = Group()
    """The rank that hands this one its activations, and this one."""
    after: Group = Group()
    """This rank, and the one that it hands its activations to."""

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1

    def layers(self, total: int) -> range:
        """By default the later stages have any fewer, since the last also runs the head."""
        lengths = self.lengths or [len(range(stage, total, self.count)) for stage in range(self.count)]
        return range(sum(lengths[: self.index]), sum(lengths[: self.index + 1]))


@dataclass(frozen=True)
class Ranks:
    tensor: Group = Group()
    """Each holds a shard of every layer."""
    branches: Group = Group()
    """Each runs some of a denoising step's guidance branches."""
    stage: PipelineStage = PipelineStage()
