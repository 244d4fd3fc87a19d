"""Times a model's first output and its decode step."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from omnihal.bench.bandwidth import read_bandwidth
from omnihal.bench.requests import RequestMaker
from omnihal.models.families import built_in_size
from omnihal.models.qwen3_tts import SpeechFrontEnd
from omnihal.plan import Plan
from omnihal.platforms import open_platform
from omnihal.platforms.ops.selection import dtype_name
from omnihal.runtime.client import Client
from omnihal.runtime.messages import Output, Request, Stats
from omnihal.runtime.settings import Settings


@dataclass(frozen=True)
class Workload:
    batches: tuple[int, ...]
    steps: int
    prompt_tokens: int | None
    repeats: int


@dataclass(frozen=True)
class BatchResult:
    batch: int
    step_ms: float
    """One decode step of the whole batch. For speech, a frame without the codec."""
    per_second: float
    share_of_floor: float
    times_real_time: float | None
    """Seconds of speech made in a second, with prefill and the codec, over the whole batch."""


@dataclass(frozen=True)
class Result:
    model: str
    weights: str
    dtype: str
    device: str
    hardware: str
    simulated: bool
    unit: str
    bandwidth_gb_s: float
    floor_ms: float
    first_output_ms: float
    batches: tuple[BatchResult, ...]
    stats: Stats


def run_benchmark(
    model: str, flags: Mapping[str, Any], workload: Workload, show: Callable[[str], None]
) -> Result:
    """The prefix cache is off, so every prompt is computed whole."""
    random = (
        built_in_size(model) is not None if flags.get("random_weights") is None else flags["random_weights"]
    )
    settings = Settings.parse(**{**flags, "random_weights": random, "prefix_cache": False})
    settings = replace(settings, max_batch=max(settings.max_batch, *workload.batches))
    plan = Plan.make(model, settings).download()
    show(f"Loading {model}")
    front_end, client = plan.front_end, plan.start()
    try:
        ready, speaks = client.ready, isinstance(front_end, SpeechFrontEnd)
        make = RequestMaker(front_end, workload.prompt_tokens, ready.limits.max_context)
        bandwidth = read_bandwidth(open_platform(settings.device, settings.simulate))
        floor = front_end.blueprint.weights_per_step * ready.dtype.itemsize / bandwidth
        rate = front_end.blueprint.codec.sample_rate if isinstance(front_end, SpeechFrontEnd) else None
        show("Timing the first output")
        first = _median(lambda: _first_output(client, make), 3 * workload.repeats)
        rows = []
        for batch in workload.batches:
            show(f"Timing batch {batch}")
            rows.append(_time_batch(client, make, workload, batch, floor, rate))
        return Result(
            model,
            "random" if random else "real",
            dtype_name(ready.dtype),
            ready.platform.name,
            ready.platform.hardware,
            ready.platform.simulated,
            "frame" if speaks else "token",
            bandwidth / 1e9,
            floor * 1e3,
            first * 1e3,
            tuple(rows),
            client.inspect(),
        )
    finally:
        client.close()


def _median(measure: Callable[[], float], repeats: int) -> float:
    measure()  # Compiles and captures.
    return statistics.median(measure() for _ in range(repeats))


def _first_output(client: Client, make: RequestMaker) -> float:
    """From the text, through the front end, to the first output in the caller's hands."""
    client.inspect()  # Waits until the device has finished with the request before.
    begun = time.perf_counter()
    with closing(client.stream(make(8, streamed=True))) as outputs:
        next(outputs)
        return time.perf_counter() - begun


def _run_together(client: Client, requests: Sequence[Request]) -> tuple[float, list[Output]]:
    with ThreadPoolExecutor(len(requests)) as pool:
        begun = time.perf_counter()
        outputs = list(pool.map(lambda request: Output.join(list(client.stream(request))), requests))
        return time.perf_counter() - begun, outputs


def _time_batch(
    client: Client, make: RequestMaker, workload: Workload, batch: int, floor: float, sample_rate: int | None
) -> BatchResult:
    def undecoded(outputs: int) -> float:
        return _run_together(client, [replace(make(outputs), decode=False) for _ in range(batch)])[0]

    def times_real_time() -> float:
        seconds, outputs = _run_together(client, [make(workload.steps, streamed=True) for _ in range(batch)])
        return sum(len(o.signal) for o in outputs if o.signal is not None) / (sample_rate or 1) / seconds

    whole = _median(lambda: undecoded(workload.steps + 1), workload.repeats)
    step = max(whole - _median(lambda: undecoded(1), workload.repeats), 1e-9) / workload.steps
    speed = _median(times_real_time, workload.repeats) if sample_rate else None
    return BatchResult(batch, step * 1e3, batch / step, floor / step, speed)
