"""Runs the shards of a text decoder on threads, with no engine and no processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch

from omnihal.models.text.decoder import TextBlueprint
from omnihal.platforms import Platform
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.paged_batch import PagedBatch
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.config import Config
from omnihal.runtime.ranks import Group
from omnihal.runtime.weights import WeightLoader


@dataclass(frozen=True)
class ThreadGroup(Group):
    barrier: threading.Barrier = None
    board: dict = None

    def sum(self, x):
        return x.copy_(self.gather(x).sum(0))

    def gather(self, x):
        assert x.is_contiguous()
        self.board[self.rank] = x
        self.barrier.wait()
        gathered = torch.stack([self.board[rank] for rank in range(self.size)])
        self.barrier.wait()
        return gathered


def loader_of(folder, dtype=torch.float32, **options):
    return WeightLoader(Checkpoint.find(folder), dtype, torch.device("cpu"), **options)


def build(loader):
    blueprint = TextBlueprint.read(Config.read(loader.checkpoint, "config.json"))
    blueprint.check_split(loader.shards.size, 1)
    return blueprint.build(loader, OpTable(Selector(Platform(), Fallbacks())), max_batch=1).generator


def logits(decoder, ids):
    count = len(ids)
    table, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.tensor([count], dtype=torch.int32)
    batch = PagedBatch(table, lengths, torch.arange(count), [count])
    x, caches = decoder.embed(torch.tensor(ids)[:, None]), decoder.attention.allocate(1, count)
    return decoder.logits(decoder.forward(x, torch.arange(count)[:, None], caches, batch))


def sharded_logits(loader, size, ids):
    """[ids, vocabulary], on which all ranks must agree to the bit."""
    barrier, board = threading.Barrier(size, timeout=60), {}
    decoders = [
        build(replace(loader, shards=ThreadGroup(rank, size, barrier, board))) for rank in range(size)
    ]
    with ThreadPoolExecutor(size) as pool:
        first, *others = pool.map(lambda decoder: logits(decoder, ids), decoders)
    assert first.is_contiguous() and all(torch.equal(first, other) for other in others)
    return first
