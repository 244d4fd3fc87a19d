"""A model's weights on a device, with the kernels, graphs and limits that go with them."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from omnihal.platforms import Memory, Platform
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.host_memory import host_memory
from omnihal.platforms.ops.selection import Selector, dtype_name
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.graph_registry import GraphRegistry
from omnihal.runtime.host_copy import HostCopy
from omnihal.runtime.lockstep import Lockstep
from omnihal.runtime.messages import KernelUse, Ready
from omnihal.runtime.pipeline import Blueprint, Pipeline
from omnihal.runtime.rank_ops import RankOps
from omnihal.runtime.ranks import Group
from omnihal.runtime.settings import Settings, resolve_limits
from omnihal.runtime.weights import WeightLoader


@dataclass(frozen=True)
class Job:
    """All that a worker needs to build an engine."""

    blueprint: Blueprint
    checkpoint: Checkpoint
    settings: Settings


class LoadedModel:
    def __init__(
        self, platform: Platform, job: Job, lockstep: Lockstep, check_open: Callable[[], None]
    ) -> None:
        settings, info = job.settings, platform.info
        dtype = settings.resolve_dtype(info)
        self.platform, self.job, self.lockstep, self._check_open = platform, job, lockstep, check_open
        kinds = lockstep.share(
            "the devices", (dtype, settings.graphs and info.graphs, info.collective_backend)
        )
        if len(set(kinds)) > 1:
            raise DeviceUnavailable(
                "the ranks' devices differ in default dtype, graphs or collectives; use devices of one kind"
            )
        self._uses_host_memory = "memory" in info.defaults
        self.ranks = lockstep.connect(platform)
        self.fallbacks = Fallbacks(settings.strict)
        fused = settings.kernels == "auto"
        selector = Selector(
            platform, self.fallbacks, fused=fused, graphs=settings.graphs, compile=settings.compile
        )
        self.ops = (
            RankOps(selector, lockstep, self.ranks, settings.compile)
            if settings.ranks > 1
            else OpTable(selector)
        )
        self.graphs = GraphRegistry(platform, self.ops, self.fallbacks, settings.graphs, lockstep)
        self._loader = WeightLoader(
            job.checkpoint,
            dtype,
            platform.device,
            settings.random_weights,
            self.proceed,
            self.ranks.tensor,
            settings.lora,
            settings.lora_scale,
            memory=self._memory().total,
        )
        self._files = self._loader.fingerprint()
        self._on_host: HostCopy[Pipeline] | None = None
        self._pipeline: Pipeline | None = None

        free_at_first = self._memory().free
        attention = self.pipeline().generator.attention
        page_size = math.lcm(*lockstep.share("the page size", self.ops.page_size(attention.spec())))
        platform.release_memory()
        memory = self._memory()
        allowance = settings.allowance(memory.total, taken=free_at_first - memory.free)
        limits = resolve_limits(
            settings,
            job.blueprint.max_context,
            page_size,
            attention.token_bytes,
            min(lockstep.share("the free memory", memory.free)),
            None if allowance is None else min(lockstep.share("the allowed memory", allowance)),
            contexts=2 if self.pipeline().iterative else 1,  # A refinement holds several prefixes at once.
        )
        self.ready = Ready(info, dtype, limits)

    def proceed(self) -> None:
        """Comes before each piece of a load or a warm-up, and raises to abandon it."""
        self._check_open()
        self.lockstep.advance(slow=True)

    def _memory(self) -> Memory:
        """This rank's. Ranks that use the host's have equal parts, measured while none of them loads."""
        self.lockstep.share("the memory", None)
        memory = self.platform.memory()
        self.lockstep.share("the memory", None)
        parts = self.job.settings.ranks if self._uses_host_memory else 1
        return Memory(memory.free // parts, memory.total // parts)

    def pipeline(self) -> Pipeline:
        """Puts the weights on the device if they are not there: from the host's copy, or else the files."""
        if self._pipeline is None and self._on_host:
            self.lockstep.advance(slow=True)
            self._pipeline = self._on_host.restore()
        elif self._pipeline is None:
            if self._loader.fingerprint() != self._files:
                raise CheckpointError(
                    f"the files of {self.job.checkpoint.name} or its adapter have changed since the load; "
                    "put them back, or load the model anew"
                )
            self._pipeline = self.job.blueprint.build(self._loader, self.ops, self.job.settings.max_batch)
        return self._pipeline

    def copy_to_host(self) -> None:
        room = min(self.lockstep.share("the host's memory", host_memory()[0])) / self.job.settings.ranks
        if self._uses_host_memory:  # Nothing moves.
            room = math.inf
        with self.lockstep.together("the copy to the host"):
            self.lockstep.advance(slow=True)
            on_host = HostCopy(self.pipeline(), self.platform.device, (OpTable, WeightLoader, Group), room)
        self._on_host = on_host

    def drop_host_copy(self) -> None:
        self._on_host = None

    def leave_device(self) -> None:
        self.platform.synchronize()
        self.graphs.release()
        self._pipeline = None

    def all_fallbacks(self) -> tuple[str, ...]:
        """Rank 0's, and then those that only other ranks have."""
        first, *others = self.lockstep.share("the fallbacks", list(map(str, self.fallbacks.all())))
        more = (
            f"rank {rank}: {one}" for rank, own in enumerate(others, 1) for one in own if one not in first
        )
        return (*first, *more)

    def kernels(self) -> tuple[KernelUse, ...]:
        uses = Counter(
            (choice.op.name, dtype_name(choice.spec.dtype), choice.provider, "; ".join(choice.passed_over))
            for choice in self.ops.selector.choices.values()
        )
        return tuple(KernelUse(*use, shapes) for use, shapes in sorted(uses.items()))
