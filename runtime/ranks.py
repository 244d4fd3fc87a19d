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


@dataclass(frozen=True)
class Ranks:
    tensor: Group = Group()
    """Each holds a shard of every layer."""
    branches: Group = Group()
    """Each runs some of an iterative step's branches."""
