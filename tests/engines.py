"""Drives an engine step by step on the test's own thread."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

from omnihal.models.families import FrontEnd, find_checkpoint, open_front_end
from omnihal.platforms import open_platform
from omnihal.runtime.engine import Engine, open_engine
from omnihal.runtime.loaded_model import Job
from omnihal.runtime.messages import Failure, Output
from omnihal.runtime.settings import Settings


def _whole(parts):
    if isinstance(parts[-1], Failure):
        return parts[-1]
    return Output.join(parts) if isinstance(parts[-1], Output) else parts


@dataclass
class Driver:
    engine: Engine
    front_end: FrontEnd

    def request(self, prompt, streamed=False, **options):
        return self.front_end.request(prompt, options, self.engine.ready.limits.max_context, streamed)

    def run(self, *requests):
        """Submits the requests together. Gives each one's whole output, or its failure."""
        for id, request in enumerate(requests):
            self.engine.submit(id, request)
        replies = self.drain()
        return [replies[id] for id in range(len(requests))]

    def drawing(self, prompt, **options):
        return self.front_end.drawing(prompt, options, self.engine.ready.limits)

    def drain(self):
        """A refinement gives the list of its replies."""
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
        slots = list(range(1, engine.ready.limits.max_batch + 1))
        assert not engine.busy
        assert stats.free_pages == stats.total_pages
        assert sorted(engine._stages.generator.scheduler.free_slots) == slots
        assert engine._stages.decoder is None or sorted(engine._stages.decoder.free_slots) == slots
        assert engine._stages.iterative is None or not engine._stages.iterative.jobs
        assert not (engine._open or engine._gathered or engine._fed_at or engine._stages.generator.compiling)


@contextmanager
def drive(model, target, **settings):
    """Float32 and strict, unless told otherwise. A built-in size gets random weights."""
    defaults = {"dtype": "float32", "strict": True, "max_batch": 8, "random_weights": isinstance(model, str)}
    settings = Settings.parse(**target, **(defaults | settings))
    checkpoint = find_checkpoint(model, settings.random_weights)
    front_end = open_front_end(checkpoint, settings.random_weights)
    with open_engine(open_platform(**target), Job(front_end.blueprint, checkpoint, settings)) as engine:
        yield Driver(engine, front_end)
