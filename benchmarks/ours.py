"""omnihal's text and speech in process, timed as `omnihal bench` does, and the rates that floors need."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

from benchmarks.turn import Turn
from omnihal.bench.arithmetic import operations, product_rate
from omnihal.bench.bandwidth import read_bandwidth
from omnihal.bench.benchmark import samples_per_second, time_first_output, time_step
from omnihal.bench.requests import RequestMaker
from omnihal.bench.subject import plan_for_timing
from omnihal.bench.workload import REPEATS, SPEECH_TOKENS, STEPS, TEXT_TOKENS
from omnihal.models.protocols import Processor
from omnihal.models.text import TextProcessor
from omnihal.platforms import open_platform
from omnihal.platforms.ops.selection import dtype_name
from omnihal.runtime.messages import Output
from omnihal.runtime.worker.client import Client

Figure = dict[str, float]
"""`ms`, and the work that was done in them: `bytes` read, `operations`, or `outputs`."""


@dataclass(frozen=True)
class Loaded:
    processor: Processor
    client: Client
    steps: int
    weight_bytes: float
    """Those that a step reads."""

    def bytes_per_step(self, batch: int, context: float) -> float:
        """The weights and the KV cache, read once."""
        ready = self.client.ready
        kv_bytes_per_token = ready.pool_bytes / ((ready.limits.pages + 1) * ready.limits.page_size)
        return self.weight_bytes + batch * context * kv_bytes_per_token

    def step(self, batch: int, tokens: int, repeats: int) -> Figure:
        seconds = time_step(self.client, self._maker(tokens), batch, self.steps, repeats)
        read = self.bytes_per_step(batch, tokens + self.steps / 2)
        return {"ms": seconds * 1e3, "bytes": read, "outputs": batch}

    def first_output(self, tokens: int, repeats: int) -> Figure:
        seconds = time_first_output(self.client, self._maker(tokens), repeats)
        return {"ms": seconds * 1e3}

    def prefill(self, tokens: int, repeats: int) -> Figure:
        assert isinstance(self.processor, TextProcessor)
        stack = self.processor.model_config.stack
        return self.first_output(tokens, repeats) | {"operations": operations(stack, tokens, tokens / 2)}

    def utterance(self, times: int, repeats: int) -> Figure:
        """`times` the usual text and frames, streamed, with the codec."""
        frames, make = times * self.steps, self._maker(times * SPEECH_TOKENS)
        one = Output.join(list(self.client.stream(make(1))))
        assert one.signal is not None
        seconds = frames * len(one.signal) / samples_per_second(self.client, make, 1, frames, repeats)
        return {"ms": seconds * 1e3, "outputs": frames}

    def _maker(self, tokens: int) -> RequestMaker:
        return RequestMaker(self.processor, tokens, self.client.ready.limits.max_context)


@contextmanager
def load(turn: Turn, model: str, **settings: Any) -> Iterator[Loaded]:
    """Parts share the device, so the sizes that follow from its free memory are given."""
    plan = plan_for_timing(model, {"device": turn.options.device, "prefill_chunk": 8192, **settings})
    plan = replace(plan, settings=replace(plan.settings, prefix_cache=settings.get("prefix_cache", False)))
    with closing(plan.start()) as client:
        yield Loaded(
            plan.processor, client, 2 if turn.options.tiny else STEPS, plan.bytes_per_step(client.ready.dtype)
        )
        turn.record(fallbacks=client.inspect().fallbacks)


def take_turn(turn: Turn, loaded: Loaded) -> None:
    """Asking the engine also waits for the device."""
    turn.record(
        fallbacks=loaded.client.inspect().fallbacks, kernels=list(map(astuple, loaded.client.kernels()))
    )
    turn.wait()


def hardware(turn: Turn) -> None:
    platform = open_platform(turn.options.device, False)
    info = platform.info
    platform.synchronize()
    turn.wait()
    turn.record(name=info.hardware, versions=dict(info.versions), dtype=dtype_name(info.default_dtype))
    turn.record(bandwidth=read_bandwidth(platform), product_rate=product_rate(platform, info.default_dtype))


def text(turn: Turn, model: str, quantize: str | None = None) -> None:
    name = "tiny-text" if turn.options.tiny else model
    with load(turn, name, quantize=quantize, max_batch=32, kv_tokens=8192) as loaded:
        measure_in_turn(turn, loaded, {f"step_{b}": partial(loaded.step, b, TEXT_TOKENS) for b in (1, 32)})


def speech(turn: Turn, model: str, quantize: str | None = None) -> None:
    name = "tiny-speech" if turn.options.tiny else model
    with load(turn, name, quantize=quantize, max_batch=32, kv_tokens=4096) as loaded:
        measures = {
            "frame": partial(loaded.step, 1, SPEECH_TOKENS),
            "frame_4": partial(loaded.step, 4, SPEECH_TOKENS),
            "first_audio": partial(loaded.first_output, SPEECH_TOKENS),
            "utterance": partial(loaded.utterance, 1),
            "long_utterance": partial(loaded.utterance, 10),
        }
        measure_in_turn(turn, loaded, measures)


def scaling(turn: Turn, model: str) -> None:
    tiny = turn.options.tiny
    tokens = 8 if tiny else TEXT_TOKENS
    with load(turn, "tiny-text" if tiny else model, max_batch=320, kv_tokens=320 * 192) as loaded:
        measures = {
            "prefill": partial(loaded.prefill, tokens),
            "long_prefill": partial(loaded.prefill, 10 * tokens),
            "step_1": partial(loaded.step, 1, tokens),
            "long_step_1": partial(loaded.step, 1, 10 * tokens),
            "step_32": partial(loaded.step, 32, tokens),
            "long_step_32": partial(loaded.step, 32, 10 * tokens),
            "step_320": partial(loaded.step, 320, tokens),
        }
        measure_in_turn(turn, loaded, measures)


def measure_in_turn(turn: Turn, loaded: Loaded, measures: Mapping[str, Callable[[int], Figure]]) -> None:
    """A measure takes the number of repeats."""
    for measure in measures.values():
        measure(1)
    take_turn(turn, loaded)
    for name, measure in measures.items():
        turn.record(**{name: measure(REPEATS)})
