"""The stages that run a pipeline, and a request's way through them.

They hold all of an engine's device memory but the weights and graphs.
"""

from collections.abc import Callable, Iterator, Sequence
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
from omnihal.runtime.messages import Output, Request, Result
from omnihal.runtime.refinement import Refinement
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
            self.iterative = IterativeStage(passes, self.generator, model.lockstep)
        if pipeline.encoder:
            self.encoder = EncoderStage(pipeline.encoder)
        self.all = [s for s in (self.decoder, self.generator, self.iterative, self.encoder) if s]
        """Of those that fill and drain each other, the drain comes first."""
        self.ring = SnapshotRing(model.platform, depth=2 if model.job.settings.overlap else 1)

    @property
    def is_crowded(self) -> bool:
        """A request that could go on waits for a slot or for pages."""
        return bool(self.generator.scheduler.next_waiting or (self.decoder and self.decoder.is_crowded))

    @property
    def waiting(self) -> int:
        """Requests that wait for their grammar, for a slot or pages, or for another's picture."""
        generator, queued = self.generator, self.iterative.waiting if self.iterative else 0
        return len(generator.compiling) + len(generator.scheduler.waiting) + queued

    def add(self, id: int, request: Request | Refinement) -> None:
        if isinstance(request, Refinement):
            assert self.iterative is not None
            self.iterative.add(id, request)
            return
        self.generator.add(id, request)
        if request.decode and self.decoder:
            self.decoder.add(id, request.streamed, request.primer)

    def set_aside(self, id: int) -> None:
        """Takes a request's slots and pages, if it is paused."""
        if self.generator.set_aside(id) and self.decoder:
            self.decoder.set_aside(id)

    def pass_on(self, results: Sequence[Result]) -> list[Result]:
        """Feeds the generator's outputs to the stage after it. Gives what is left, and that one's replies."""
        replies: list[Result] = []
        for result in results:
            if not isinstance(result, Output) or result.signal is not None:
                replies.append(result)
            elif self.iterative and result.id in self.iterative.jobs:
                replies += self.iterative.feed(result)
            elif self.decoder and result.id in self.decoder:
                replies += self.decoder.feed(result)
            else:
                replies.append(result)
        return replies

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
