"""The stages that run a pipeline. They hold all of an engine's device memory but the weights and graphs."""

from collections.abc import Callable, Iterator
from functools import partial

from omnihal.runtime.decoder_stage import DecoderStage
from omnihal.runtime.decoder_steps import DecoderSteps
from omnihal.runtime.encoder_stage import EncoderStage
from omnihal.runtime.generator_stage import GeneratorStage
from omnihal.runtime.generator_steps import GeneratorSteps
from omnihal.runtime.grammars import Grammars
from omnihal.runtime.iterative_stage import IterativeStage
from omnihal.runtime.iterative_steps import IterativeSteps
from omnihal.runtime.loaded_model import LoadedModel
from omnihal.runtime.scheduler import Scheduler
from omnihal.runtime.snapshot_ring import Lease, SnapshotRing
from omnihal.runtime.stage import Graphed


class Stages:
    def __init__(self, model: LoadedModel, scheduler: Scheduler) -> None:
        pipeline, ops, graphs, limits = model.pipeline(), model.ops, model.graphs, model.ready.limits
        self.decoder = self.iterative = self.encoder = None
        self.sample_rate = 1
        if pipeline.decoder:
            self.decoder = DecoderStage(DecoderSteps(pipeline.decoder, ops, graphs, limits.max_batch))
            self.sample_rate = pipeline.decoder.shape.sample_rate
        steps = GeneratorSteps(pipeline.generator, ops, graphs, limits, pipeline.embed_block)
        grammars = Grammars(pipeline.spellings) if pipeline.spellings else None
        self.generator = GeneratorStage(steps, scheduler, grammars, model.lockstep)
        if pipeline.iterative:
            passes = IterativeSteps(
                pipeline.iterative, steps.caches, limits, model.ranks.branches, model.lockstep
            )
            self.iterative = IterativeStage(passes, self.generator)
        if pipeline.encoder:
            self.encoder = EncoderStage(pipeline.encoder)
        self.all = [s for s in (self.decoder, self.generator, self.iterative, self.encoder) if s]
        """Of those that fill and drain each other, the drain comes first."""
        self.ring = SnapshotRing(model.platform, depth=2 if model.job.settings.overlap else 1)

    @property
    def is_crowded(self) -> bool:
        """A request that could go on waits for a slot or for pages."""
        return bool(self.generator.scheduler.next_waiting or (self.decoder and self.decoder.is_crowded))

    def warm_ups(self) -> Iterator[Callable[[Lease], object]]:
        generator = self.generator
        graphed: list[Graphed] = [stage.steps for stage in (self.decoder, generator) if stage]
        graphed.append(generator.steps.readings)
        if generator.grammars:
            graphed.append(generator.steps.masked)
            generator.grammars.warm_up()
        for steps in graphed:
            yield from (partial(steps.runner.run, step=step, items=()) for step in steps.all_steps())
        yield from generator.steps.block_warm_ups()
        if self.iterative:
            yield from self.iterative.steps.warm_ups()
        if self.encoder:
            yield self.encoder.warm_up
