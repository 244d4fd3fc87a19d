"""Many requests at once, through the public calls and with default settings. Each has a thread."""

import itertools
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

import omnihal
from benchmarks.turn import Turn
from omnihal.bench.arithmetic import operations
from omnihal.bench.subject import plan_for_timing
from omnihal.bench.workload import REPEATS, SPEECH_TOKENS
from omnihal.models.text.decoder import TextConfig
from omnihal.plan import Plan

Work = Sequence[tuple[int, int]]
"""Each request's tokens in and out."""
REQUESTS = 256
STREAMS, FRAMES = (1, 32, 128, 256, 512), 125


def mixed(turn: Turn, model: str) -> None:
    with _text(turn, model) as text:
        lengths = [(text.dice.randint(100, 1024), text.dice.randint(100, 1024)) for _ in range(REQUESTS)]
        turn.record(mixed=text.throughput(lengths))


def chat(turn: Turn, model: str, **settings: Any) -> None:
    with _text(turn, model, **settings) as text:
        turn.record(long=text.throughput([(1024, 256)] * REQUESTS))
        short = [text.throughput([(64, 16)] * REQUESTS) for _ in range(REPEATS)]
        turn.record(short=sorted(short, key=lambda figure: figure["ms"])[REPEATS // 2])
        turn.record(**{f"first_{tokens}": text.first_token(tokens) for tokens in (8192, 30_000)})
        turn.record(gap={"ms": text.worst_gap() * 1e3})


def streams(turn: Turn, model: str) -> None:
    tiny = turn.options.tiny
    with _loaded(turn, "tiny-speech" if tiny else model) as speaker:

        def listen(index: int) -> float:
            text = "".join(random.choices("0123456789", k=SPEECH_TOKENS))
            chunks = speaker.stream_speech(text, max_frames=2 if tiny else FRAMES, ignore_eos=True)
            return sum(len(chunk.audio) / chunk.sample_rate for chunk in chunks)

        for count in STREAMS:
            seconds, heard = _together(listen, range(min(count, 2) if tiny else count))
            turn.record(**{f"streams_{count}": {"ms": seconds * 1e3, "outputs": sum(heard)}})


def pictures(turn: Turn, model: str) -> None:
    side = 32 if turn.options.tiny else 512
    with _loaded(turn, "tiny-image" if turn.options.tiny else model) as painter:

        def draw(seed: int) -> object:
            return painter.image("A lighthouse.", size=(side, side), steps=8, cfg_scale=1, seed=seed)

        for count in (1, 4):
            seconds = statistics.median(_together(draw, range(count))[0] for _ in range(REPEATS))
            turn.record(**{f"pictures_{count}": {"ms": seconds * 1e3, "outputs": count}})


class _Text:
    def __init__(self, model: omnihal.Model, plan: Plan, tiny: bool) -> None:
        config = plan.processor.model_config
        assert isinstance(config, TextConfig)
        self._model, self._plan, self._config, self._scale = model, plan, config, 64 if tiny else 1
        self.dice = random.Random(0)

    def throughput(self, work: Work) -> dict[str, float]:
        work = [(self._scaled(prompt), self._scaled(outputs)) for prompt, outputs in work[:: self._scale]]

        def call(request: tuple[list[int], int]) -> int:
            prompt, outputs = request
            reply = self._model.generate(prompt, max_tokens=outputs, temperature=0.6, ignore_eos=True)
            return len(reply.token_ids)

        seconds, tokens = _together(call, [(self._ids(prompt), outputs) for prompt, outputs in work])
        return {"ms": seconds * 1e3, "outputs": sum(tokens), **self._least_work(work)}

    def first_token(self, tokens: int) -> dict[str, float]:
        seconds = statistics.median(self._time_first_token(tokens) for _ in range(REPEATS))
        return {"ms": seconds * 1e3, **self._least_work([(self._scaled(tokens), 0)])}

    def worst_gap(self) -> float:
        """Seconds between two tokens of a stream, while eight prompts of 4,000 tokens arrive."""
        burst = threading.Timer(0.3 / self._scale, _together, [self._time_first_token, [4000] * 8])
        burst.start()
        chunks = self._model.stream_text(self._ids(128), max_tokens=self._scaled(300), ignore_eos=True)
        times = [time.perf_counter() for _ in chunks]
        burst.join()
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    def _time_first_token(self, tokens: int) -> float:
        begun = time.perf_counter()
        self._model.generate(self._ids(self._scaled(tokens)), max_tokens=1)
        return time.perf_counter() - begun

    def _least_work(self, work: Work) -> dict[str, float]:
        """Prefill's arithmetic, and the bytes that decode reads with every request in one batch.

        An operation in FP8 counts as half of one in 16 bits.
        """
        stack, settings = self._config.stack, self._plan.settings
        saved = stack.weights_per_token if settings.quantize == "fp8" else 0
        each = 1 if settings.kv_dtype == "fp8" else 2
        cached = sum(outputs * (prompt + outputs / 2) for prompt, outputs in work)
        weights = max(outputs for _, outputs in work) * self._plan.bytes_per_step(torch.bfloat16)
        return {
            "operations": sum(operations(stack, prompt, prompt / 2) - prompt * saved for prompt, _ in work),
            "bytes": weights + each * cached * 2 * stack.layers * stack.kv_heads * stack.head_dim,
        }

    def _ids(self, count: int) -> list[int]:
        below = min(10_000, self._config.vocabulary)
        return [self.dice.randrange(below) for _ in range(count)]

    def _scaled(self, tokens: int) -> int:
        return max(tokens // self._scale, 1)


@contextmanager
def _loaded(turn: Turn, name: str, **settings: Any) -> Iterator[omnihal.Model]:
    with omnihal.load(name, device=turn.options.device, random_weights=True, **settings) as model:
        model.warm_up()
        turn.wait()
        yield model
        turn.record(fallbacks=model.stats().fallbacks)


@contextmanager
def _text(turn: Turn, name: str, **settings: Any) -> Iterator[_Text]:
    name = "tiny-text" if turn.options.tiny else name
    with _loaded(turn, name, **settings) as model:
        yield _Text(model, plan_for_timing(name, settings), turn.options.tiny)


def _together(call: Callable[[Any], Any], items: Sequence[Any]) -> tuple[float, list[Any]]:
    with ThreadPoolExecutor(len(items)) as threads:
        begun = time.perf_counter()
        results = list(threads.map(call, items))
        return time.perf_counter() - begun, results
