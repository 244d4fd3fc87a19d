"""Drives an engine step by step on the test's own thread."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

from omnihal.draft_plan import find_draft
from omnihal.models.families import find_checkpoint, open_processor
from omnihal.models.protocols import Processor
from omnihal.platforms import open_platform
from omnihal.runtime.engine.engine import Engine, open_engine
from omnihal.runtime.engine.loaded_model import Job
from omnihal.runtime.messages import Failure, Output
from omnihal.runtime.settings import Settings
from omnihal.runtime.stages.autoregressive.steps import AutoregressiveSteps
from omnihal.runtime.stages.stage import Batch


def _whole(parts):
    if isinstance(parts[-1], Failure):
        return parts[-1]
    return Output.join(parts) if isinstance(parts[-1], Output) else parts


@dataclass
class Driver:
    engine: Engine
    processor: Processor

    @property
    def pipeline(self):
        return self.engine.model.pipeline()

    def request(self, prompt, streamed=False, **options):
        return self.processor.request(prompt, options, self.engine.ready.limits.max_context, streamed)

    def run(self, *requests):
        """Submits the requests together. Gives each one's whole output, or its failure."""
        for id, request in enumerate(requests):
            self.engine.submit(id, request)
        replies = self.drain()
        return [replies[id] for id in range(len(requests))]

    def drawing(self, prompt, **options):
        return self.processor.drawing(prompt, options, self.engine.ready.limits)

    def drain(self):
        """A diffusion request gives the list of its replies."""
        replies = defaultdict(list)
        for _ in range(100_000):
            if not self.engine.busy:
                return {id: _whole(parts) for id, parts in replies.items()}
            for reply in self.engine.step():
                replies[reply.id].append(reply)
        raise AssertionError("the engine makes no progress")

    def assert_idle(self):
        """An idle engine has every page and slot back."""
        engine, stats = self.engine, self.engine.stats()
        assert not engine.busy
        assert stats.free_pages == stats.total_pages
        assert (stats.running, stats.waiting) == (0, 0)
        assert engine.step() == []  # Which checks that no stage holds anything.


@contextmanager
def drive(model, target, **settings):
    """Float32 and strict, unless told otherwise. A built-in size gets random weights."""
    defaults = {"dtype": "float32", "strict": True, "max_batch": 8, "random_weights": isinstance(model, str)}
    settings = Settings.parse(**target, **(defaults | settings))
    checkpoint = find_checkpoint(model, settings.random_weights)
    processor = open_processor(checkpoint, settings.random_weights)
    job = Job(processor.model_config, checkpoint, settings, draft=find_draft(processor, settings))
    with open_engine(open_platform(**target), job) as engine:
        yield Driver(engine, processor)


def record_schedules(monkeypatch):
    """Gives a list that gains each launched step, as (the ids that decode, {id: prompt tokens})."""
    schedules, launch = [], AutoregressiveSteps.launch

    def recording(self, staging, schedule):
        chunks = {chunk.sequence.id: chunk.end - chunk.start for chunk in schedule.chunks}
        schedules.append(([sequence.id for sequence in schedule.decodes], chunks))
        return launch(self, staging, schedule)

    monkeypatch.setattr(AutoregressiveSteps, "launch", recording)
    return schedules


def forbid_waits_in_launches(monkeypatch):
    """On the simulator, a launch that waits for the device then fails."""
    from omnihal.platforms import sim

    for kind in Batch.__subclasses__():
        for name in ("launch", "finish"):
            monkeypatch.setattr(kind, name, sim.forbid_waits()(getattr(kind, name)))
