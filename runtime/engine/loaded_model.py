"""A model's weights on a device, with the kernels, graphs and limits that go with them."""

import math
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from omnihal.platforms import Memory, Platform, PlatformInfo
from omnihal.platforms.collectives import passes_through_host
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.platforms.fallbacks import Fallbacks, warn_once
from omnihal.platforms.host_memory import host_memory
from omnihal.platforms.ops.selection import Selector, dtype_name
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.distributed.lockstep import Lockstep
from omnihal.runtime.distributed.rank_ops import RankOps
from omnihal.runtime.distributed.ranks import Group, PipelineStage
from omnihal.runtime.engine.footprint import footprint
from omnihal.runtime.errors import CheckpointError, InvalidRequest, OutOfMemory
from omnihal.runtime.execution.graph_registry import GraphRegistry
from omnihal.runtime.execution.host_copy import HostCopy
from omnihal.runtime.execution.pinned_memory import PinnedMemory
from omnihal.runtime.layers.pipeline import DraftGenerator, ModelConfig, Pipeline
from omnihal.runtime.limits import UNKNOWN_BYTES, DeviceClass, Room, comfortable_bytes, resolve_limits
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.weight_files import Fingerprint
from omnihal.runtime.loading.weights import WeightLoader
from omnihal.runtime.messages import KernelUse, Ready
from omnihal.runtime.settings import Settings


@dataclass(frozen=True)
class DraftSource:
    model_config: ModelConfig
    checkpoint: Checkpoint


@dataclass(frozen=True)
class Job:
    """All that a worker needs to build an engine."""

    model_config: ModelConfig
    checkpoint: Checkpoint
    settings: Settings
    files: Fingerprint | None = None
    """What the model's first worker found. Its successors refuse any other files."""
    may_reclaim: bool = False
    """Other models' pools could shrink. So with too little room the load fails, to be tried again."""
    draft: DraftSource | None = None

    def dtype_on(self, info: PlatformInfo) -> torch.dtype:
        dtype = self.settings.resolve_dtype(info)
        unasked = dtype == torch.float16 and self.settings.dtype == "auto"
        return torch.float32 if unasked and not self.model_config.survives_float16 else dtype


def load_models(
    platform: Platform, jobs: Sequence[Job], lockstep: Lockstep, check_open: Callable[[], None]
) -> list["LoadedModel"]:
    """All the weights come first, and what they leave is shared out by each model's needs.

    The smallest takes its part first, so that what it does not use goes to the others.
    """
    models = [LoadedModel(platform, job, lockstep, check_open) for job in jobs]
    room, waiting = models[0].measure_room(), sorted(models, key=lambda model: model.comfortable_bytes)
    while waiting:
        part = room.part(waiting[0].comfortable_bytes, sum(model.comfortable_bytes for model in waiting))
        room = room.less(min(waiting.pop(0).take(part), part.free))
    return models


class LoadedModel:
    ready: Ready
    host_pages: list[torch.Tensor]
    """The host tier's memory, which lasts through a sleep. `take` sets both."""

    def __init__(
        self, platform: Platform, job: Job, lockstep: Lockstep, check_open: Callable[[], None]
    ) -> None:
        settings, info = job.settings, platform.info
        dtype = job.dtype_on(info)
        self.platform, self.job, self.lockstep, self._check_open = platform, job, lockstep, check_open
        graphs = settings.graphs and info.graphs
        if graphs and settings.ranks > 1 and passes_through_host(platform):
            warn_once(f"several {info.name} ranks run without graphs, since their collectives use the host")
            graphs = False
        kinds = lockstep.share("the devices", (dtype_name(dtype), graphs, info.collective_backend))
        if len(set(kinds)) > 1:
            raise DeviceUnavailable(
                "the ranks' devices differ in default dtype, graphs or collectives; use devices of one kind"
            )
        self._uses_host_memory, self._knows_memory = info.shares_host_memory, info.knows_memory
        if settings.memory_fraction and not self._knows_memory:
            raise InvalidRequest(f"{info.name} reports no memory figures; set kv_tokens, not memory_fraction")
        self._ranks_here = lockstep.share("the machines", machine := socket.gethostname()).count(machine)
        self.ranks = lockstep.connect(platform)
        self.fallbacks = Fallbacks(settings.strict)
        fused = settings.kernels == "auto"
        selector = Selector(platform, self.fallbacks, fused=fused, graphs=graphs, compile=settings.compile)
        self.ops = (
            RankOps(selector, lockstep, self.ranks, settings.compile)
            if settings.ranks > 1
            else OpTable(selector)
        )
        self.graphs = GraphRegistry(platform, self.ops, self.fallbacks, graphs, lockstep)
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
            quantize=settings.quantize,
            expert_parallel=settings.expert_parallel,
            stage=self.ranks.stage,
        )
        self._files = self._loader.fingerprint() if job.files is None else job.files
        self._on_host: HostCopy[Pipeline] | None = None
        self._sleep_memory = PinnedMemory(platform)
        self._pipeline: Pipeline | None = None

        self._at_first = at_first = self._memory()
        device = DeviceClass.of(settings, at_first.free, at_first.total, self._uses_host_memory)
        self._device = min(lockstep.share("the devices' sizes", device))
        self._largest_batch = settings.max_batch or self._device.batch
        needs = footprint(self.pipeline(), job.model_config.max_context)
        by_rank = lockstep.share("the size of a token's KV", needs.kv_bytes_per_token)  # Stages may differ.
        self._needs = replace(needs, kv_bytes_per_token=max(by_rank))
        page_size = self.ops.page_size(self.pipeline().generator.attention.spec())
        self._page_size = math.lcm(*lockstep.share("the page size", page_size))

    @property
    def comfortable_bytes(self) -> int:
        return comfortable_bytes(self.job.settings, self._device, self._needs)

    def measure_room(self) -> Room:
        """What is left for KV pools and steps, now that this model's weights and later ones' are loaded."""
        share = self.lockstep.share
        self.platform.release_memory()
        memory = self._memory()
        free = min(share("the free memory", memory.free))
        allowance = self.job.settings.allowance(memory.total, self._at_first.free - memory.free)
        return Room(free, None if allowance is None else min(share("the allowed memory", allowance)))

    def take(self, room: Room) -> int:
        """Sizes the KV pool for that room, and gives the bytes that it and the steps will need."""
        job, settings = self.job, self.job.settings
        if job.may_reclaim and room.free < self.comfortable_bytes:
            raise OutOfMemory("other models hold the memory that this one's KV pool needs")
        limits = resolve_limits(settings, self._device, self._needs, self._page_size, *room)
        # A picture's request is checked against the size that its model's pool had at the load.
        fixed = settings.kv_tokens or settings.memory_fraction or self.pipeline().diffusion
        may_shrink = not (fixed or self._uses_host_memory) and limits.pages > limits.request_pages
        self.ready = Ready(self.platform.info, job.dtype_on(self.platform.info), limits, may_shrink)
        self.host_pages = self._allocate_host_pages(limits.host_pages) if limits.host_pages else []
        return limits.pool_bytes + self._needs.workspace(limits.max_batch, limits.prefill_chunk)

    def _allocate_host_pages(self, count: int) -> list[torch.Tensor]:
        size = self._page_size * self.pipeline().generator.attention.kv_bytes_per_token
        room = self._host_room()
        with self.lockstep.together("the host tier"):
            self.lockstep.advance(slow=True)
            memory = PinnedMemory(self.platform)
            if (needed := count * size) > room or (needed := memory.lacks([size] * count)) > room:
                raise InvalidRequest(
                    f"the host tier needs {needed / 2**20:.0f} MiB, and the host has {room / 2**20:.0f} MiB "
                    "for it; lower host_kv_tokens"
                )
            return memory.pieces([size] * count)

    def _host_room(self) -> float:
        """The free bytes of the host's memory, for each rank."""
        return min(self.lockstep.share("the host's memory", host_memory()[0] / self._ranks_here))

    def shrink_pool(self) -> bool:
        """Lowers the limits to a pool of one context, and says whether that changed them."""
        limits = self.ready.limits
        if not self.ready.may_shrink:
            return False
        pool_bytes = limits.pool_bytes // (limits.pages + 1) * (limits.request_pages + 1)
        smaller = replace(limits, pages=limits.request_pages, pool_bytes=pool_bytes)
        self.ready = replace(self.ready, limits=smaller, may_shrink=False)
        return True

    def proceed(self) -> None:
        """Comes before each piece of a load or a warm-up, and raises to abandon it."""
        self._check_open()
        self.lockstep.advance(slow=True)

    def _memory(self) -> Memory:
        """This rank's. Ranks that use the host's have equal parts, measured while none of them loads."""
        if not self._knows_memory:
            return Memory(UNKNOWN_BYTES, UNKNOWN_BYTES)
        self.lockstep.share("the memory", None)
        memory = self.platform.memory()
        self.lockstep.share("the memory", None)
        parts = self._ranks_here if self._uses_host_memory else 1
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
            self._pipeline = self.job.model_config.build(self._loader, self.ops, self._largest_batch)
            generator, fp8 = self._pipeline.generator, self.job.settings.kv_dtype == "fp8"
            generator.attention = replace(generator.attention, fp8_cache=fp8)
            if self.job.draft:
                self._pipeline = replace(self._pipeline, draft=self._load_draft(self.job.draft, fp8))
        return self._pipeline

    def _load_draft(self, source: DraftSource, fp8_cache: bool) -> DraftGenerator:
        """Its files may change between loads, since no reply depends on them."""
        whole = replace(self._loader, shards=Group(), expert_parallel=1, stage=PipelineStage())
        loader = replace(whole, checkpoint=source.checkpoint, lora=None, quantize=None)
        generator = source.model_config.build(loader, self.ops, self._largest_batch).generator
        generator.attention = replace(generator.attention, fp8_cache=fp8_cache)
        own_weights = self.job.model_config.weights_per_step / self.job.settings.shards
        return DraftGenerator(generator, source.model_config.weights_per_step / own_weights)

    def copy_to_host(self) -> None:
        room = self._host_room()
        with self.lockstep.together("the copy to the host"):
            self.lockstep.advance(slow=True)
            on_host = HostCopy(self.pipeline(), self._sleep_memory, (OpTable, WeightLoader, Group), room)
        self._on_host = on_host

    def drop_host_copy(self, keep_memory: bool) -> None:
        """Pinning memory takes longer than filling it, so it is worth keeping for the next sleep."""
        self._on_host = None
        if not keep_memory or self._uses_host_memory or "pinning" in self.ready.platform.defaults:
            self._sleep_memory.release()

    def release_graphs(self) -> None:
        self.platform.synchronize()
        self.graphs.release()

    def leave_device(self) -> None:
        self.release_graphs()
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
