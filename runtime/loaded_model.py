"""A model's weights on a device, with the kernels, graphs and limits that go with them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from omnihal.platforms import Platform
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.selection import Selector, dtype_name
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.graph_registry import GraphRegistry
from omnihal.runtime.host_copy import HostCopy
from omnihal.runtime.messages import KernelUse, Ready
from omnihal.runtime.pipeline import Blueprint, Pipeline
from omnihal.runtime.ranks import Group, Ranks
from omnihal.runtime.settings import Settings, resolve_limits
from omnihal.runtime.weights import WeightLoader


@dataclass(frozen=True)
class Job:
    """All that a worker needs to build an engine."""

    blueprint: Blueprint
    checkpoint: Checkpoint
    settings: Settings


class LoadedModel:
    def __init__(self, platform: Platform, job: Job, ranks: Ranks, check_open: Callable[[], None]) -> None:
        settings, info = job.settings, platform.info
        dtype = settings.resolve_dtype(info)
        self.platform, self.job, self.ranks = platform, job, ranks
        self.fallbacks = Fallbacks(settings.strict)
        fused = settings.kernels == "auto"
        self.ops = OpTable(
            Selector(platform, self.fallbacks, fused=fused, graphs=settings.graphs, compile=settings.compile)
        )
        self.graphs = GraphRegistry(platform, self.ops, self.fallbacks, settings.graphs)
        self._loader = WeightLoader(
            job.checkpoint,
            dtype,
            platform.device,
            settings.random_weights,
            check_open,
            ranks.tensor,
            settings.lora,
            settings.lora_scale,
        )
        self._files = self._loader.fingerprint()
        self._on_host: HostCopy[Pipeline] | None = None
        self._pipeline: Pipeline | None = None

        free_at_first = platform.memory().free
        attention = self.pipeline().generator.attention
        page_size = self.ops.page_size(attention.spec())
        platform.release_memory()
        memory = platform.memory()
        limits = resolve_limits(
            settings,
            job.blueprint.max_context,
            page_size,
            attention.token_bytes,
            memory.free,
            settings.allowance(memory.total, taken=free_at_first - memory.free),
            contexts=2 if self.pipeline().iterative else 1,  # A refinement holds several prefixes at once.
        )
        self.ready = Ready(info, dtype, limits, (limits.pages + 1) * page_size * attention.token_bytes)

    def pipeline(self) -> Pipeline:
        """Puts the weights on the device if they are not there: from the host's copy, or else the files."""
        if self._pipeline is None and self._on_host:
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
        self._on_host = HostCopy(self.pipeline(), self.platform.device, (OpTable, WeightLoader, Group))

    def drop_host_copy(self) -> None:
        self._on_host = None

    def leave_device(self) -> None:
        self.platform.synchronize()
        self.graphs.release()
        self._pipeline = None

    def kernels(self) -> tuple[KernelUse, ...]:
        uses = Counter(
            (choice.op.name, dtype_name(choice.spec.dtype), choice.provider, "; ".join(choice.passed_over))
            for choice in self.ops.selector.choices.values()
        )
        return tuple(KernelUse(*use, shapes) for use, shapes in sorted(uses.items()))
