"""Runs the shards of a text decoder on threads, with no engine and no processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch

from omnihal.models.text.decoder import TextConfig
from omnihal.platforms import Platform
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.paged_batch import PagedBatch
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.distributed.ranks import Group
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import WeightLoader
from omnihal.runtime.settings import Settings


@dataclass(frozen=True)
class ThreadGroup(Group):
    barrier: threading.Barrier = None
    parts: dict = None

    def sum(self, x):
        return x.copy_(self.gather(x).sum(0))

    def gather(self, x):
        assert x.is_contiguous()
        self.parts[self.rank] = x
        self.barrier.wait()
        gathered = torch.stack([self.parts[rank] for rank in range(self.size)])
        self.barrier.wait()
        return gathered


def loader_of(folder, dtype=torch.float32, **options):
    return WeightLoader(Checkpoint.find(folder), dtype, torch.device("cpu"), **options)


def build(loader):
    model_config = TextConfig.read(Config.read(loader.checkpoint, "config.json"))
    model_config.check_split(Settings(tensor_parallel=loader.shards.size))
    return model_config.build(loader, OpTable(Selector(Platform(), Fallbacks())), max_batch=1).generator


def logits(decoder, ids):
    count = len(ids)
    table, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.tensor([count], dtype=torch.int32)
    batch = PagedBatch(table, lengths, torch.arange(count), [count])
    x, caches = decoder.embed(torch.tensor(ids)[:, None]), decoder.attention.allocate(1, count)
    return decoder.logits(decoder.forward(x, torch.arange(count)[:, None], caches, batch))


def sharded_logits(loader, size, ids):
    """[ids, vocabulary], on which all ranks must agree to the bit."""
    barrier, parts = threading.Barrier(size, timeout=60), {}
    decoders = [
        build(replace(loader, shards=ThreadGroup(rank, size, barrier, parts))) for rank in range(size)
    ]
    with ThreadPoolExecutor(size) as pool:
        first, *others = pool.map(lambda decoder: logits(decoder, ids), decoders)
    assert first.is_contiguous() and all(torch.equal(first, other) for other in others)
    return first
