"""The stages that run a pipeline, and a request's way through them.

They hold all of an engine's device memory but the weights and graphs.
"""

from collections.abc import Callable, Iterator, Sequence

from omnihal.runtime.diffusion_request import DiffusionRequest
from omnihal.runtime.engine.loaded_model import LoadedModel
from omnihal.runtime.errors import EngineError, InvalidRequest
from omnihal.runtime.execution.pipeline_ring import PipelineRing
from omnihal.runtime.execution.snapshot_ring import SnapshotRing
from omnihal.runtime.execution.step import WarmUp
from omnihal.runtime.messages import Output, Request, Result
from omnihal.runtime.stages.autoregressive.grammars import Grammars
from omnihal.runtime.stages.autoregressive.scheduler import Scheduler
from omnihal.runtime.stages.autoregressive.stage import AutoregressiveStage
from omnihal.runtime.stages.autoregressive.steps import AutoregressiveSteps
from omnihal.runtime.stages.codec.stage import CodecStage
from omnihal.runtime.stages.codec.steps import CodecSteps
from omnihal.runtime.stages.diffusion.stage import DiffusionStage
from omnihal.runtime.stages.diffusion.steps import DiffusionSteps
from omnihal.runtime.stages.drafts.stage import DraftingStage
from omnihal.runtime.stages.drafts.steps import DraftingSteps
from omnihal.runtime.stages.encoder import EncoderStage
from omnihal.runtime.stages.paging.export import ExportStage
from omnihal.runtime.stages.paging.stage import PagingStage
from omnihal.runtime.stages.source import SourceStage
from omnihal.runtime.stages.stage import Stage

CACHED_PRIMERS = 16


class Stages:
    def __init__(self, model: LoadedModel, scheduler: Scheduler) -> None:
        pipeline, ops, graphs, limits = model.pipeline(), model.ops, model.graphs, model.ready.limits
        self._model, self._prefix_cache = model, model.job.settings.prefix_cache
        self.codec = self.diffusion = self.encoder = self.source = None
        self.sample_rate = 1
        if pipeline.decoder:
            primers = CACHED_PRIMERS if pipeline.encoder and self._prefix_cache else 0
            self.codec = CodecStage(CodecSteps(pipeline.decoder, ops, graphs, limits.max_batch, primers))
            self.sample_rate = pipeline.decoder.shape.sample_rate
        steps = self._generator_steps()
        grammars = Grammars(pipeline.token_bytes) if pipeline.token_bytes else None
        stage = DraftingStage if limits.draft_tokens else AutoregressiveStage
        self.generator: AutoregressiveStage = stage(steps, scheduler, grammars, model.lockstep)
        if pipeline.diffusion:
            ranks = model.ranks.branches, model.lockstep
            denoising = DiffusionSteps(pipeline, steps.caches, ops, graphs, limits, *ranks)
            self.diffusion = DiffusionStage(denoising, self.generator)
        if pipeline.encoder:
            self.encoder = EncoderStage(pipeline.encoder)
        if pipeline.source_encoder:
            self.source = SourceStage(pipeline.source_encoder, self.generator, graphs)
        self.paging = PagingStage(self.generator, model.platform, model.fallbacks, model.host_pages)
        self.exports = ExportStage(self.generator, self.paging)
        stages = (self.codec, self.generator, self.diffusion, self.encoder, self.source)
        self.all: list[Stage] = [stage for stage in (*stages, self.paging, self.exports) if stage]
        """The codec comes first, so that frames do not pile up."""
        self.ring = _ring(model)

    @property
    def is_crowded(self) -> bool:
        """A request that could go on waits for a slot or for pages."""
        return self.generator.scheduler.is_crowded or bool(self.codec and self.codec.is_crowded)

    @property
    def waiting(self) -> int:
        """Requests that wait for their grammar, for a slot or pages, or for another's picture."""
        generator, queued = self.generator, self.diffusion.waiting if self.diffusion else 0
        compiling = sum(not sequence.outputs for sequence in generator.awaiting_grammar.values())
        return compiling + len(generator.scheduler.waiting) + queued

    def check_empty(self) -> None:
        """For an idle engine. A leak would slowly starve it, so it stops at once instead."""
        for stage in self.all:
            if not stage.is_empty:
                raise EngineError(
                    f"the idle engine's {type(stage).__name__} holds a request, a slot or a page"
                )

    def add(self, id: int, request: Request | DiffusionRequest) -> None:
        if isinstance(request, DiffusionRequest):
            assert self.diffusion is not None
            self.diffusion.add(id, request)
            return
        if request.output_options.routed_experts and self._model.ranks.stage.count > 1:
            raise InvalidRequest(
                "routed_experts needs every layer on one rank; load without pipeline_parallel"
            )
        shares = self._prefix_cache and request.source is None  # A page's key does not cover the source.
        first = self.exports if request.exports else self.generator
        first.add(id, request, b"shared " + request.cache_salt if shares else None)
        if request.decode and self.codec:
            self.codec.add(id, request)

    def set_aside(self, id: int) -> None:
        """Takes a request's slots and pages, if it is paused."""
        if self.generator.set_aside(id) and self.codec:
            self.codec.set_aside(id)

    def pass_on(self, results: Sequence[Result]) -> list[Result]:
        """Feeds the generator's outputs to the stage after it. Gives what is left, and that one's replies."""
        later = self.diffusion or self.codec
        replies: list[Result] = []
        for result in results:
            if later and isinstance(result, Output) and result.signal is None and result.id in later:
                replies += later.feed(result)
            elif not (isinstance(result, Output) and result.id in self.exports):
                replies.append(result)
        return replies

    def replace_pool(self, release_memory: Callable[[], None]) -> None:
        """Frees the KV pool, and then makes one of the size that the model's limits give."""
        del self.generator.steps
        self.paging.release_copier()
        release_memory()
        self.generator.steps = self._generator_steps()
        self.exports.start_again()

    def _generator_steps(self) -> AutoregressiveSteps:
        model, limits = self._model, self._model.ready.limits
        steps = DraftingSteps if limits.draft_tokens else AutoregressiveSteps
        return steps(model.pipeline(), model.ops, model.graphs, limits)

    def warm_ups(self) -> Iterator[WarmUp]:
        if self.codec:
            yield from self.codec.steps.warm_ups()
        yield from self.generator.warm_ups()
        if self.diffusion:
            yield from self.diffusion.steps.warm_ups()
        if self.encoder:
            yield self.encoder.warm_up
        if self.source:
            yield from self.source.warm_ups()


def _ring(model: LoadedModel) -> SnapshotRing:
    settings, lockstep = model.job.settings, model.lockstep
    if (stages := settings.pipeline_parallel) > 1:
        return PipelineRing(
            model.platform, stages, lockstep, is_last_rank=lockstep.rank == settings.ranks - 1
        )
    return SnapshotRing(model.platform, depth=2 if settings.overlap else 1)
