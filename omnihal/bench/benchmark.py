"""Times a model's first output and its decode step."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from omnihal.bench.bandwidth import read_bandwidth
from omnihal.bench.requests import RequestMaker
from omnihal.bench.subject import Subject, describe_subject
from omnihal.bench.workload import FIRST_OUTPUTS
from omnihal.models.protocols import Speaks
from omnihal.plan import Plan
from omnihal.platforms import open_platform
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.limits import SMALLEST_DEFAULT_BATCH, Limits
from omnihal.runtime.messages import Output, Request, Stats
from omnihal.runtime.worker.client import Client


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
class Result(Subject):
    unit: str
    bandwidth_gb_s: float
    floor_ms: float
    first_output_ms: float
    batches: tuple[BatchResult, ...]
    stats: Stats


def run_benchmark(model: str, plan: Plan, workload: Workload, show: Callable[[str], None]) -> Result:
    settings = replace(
        plan.settings, max_batch=max(plan.settings.max_batch or SMALLEST_DEFAULT_BATCH, *workload.batches)
    )
    plan, processor = replace(plan, settings=settings).download(), plan.processor
    show(f"Loading {model}")
    with closing(plan.start()) as client:
        ready, steps, repeats = client.ready, workload.steps, workload.repeats
        make = RequestMaker(processor, workload.prompt_tokens, ready.limits.max_context)
        _require_room(make(steps + 1), max(workload.batches), ready.limits)
        bandwidth = read_bandwidth(open_platform(settings.device, settings.simulate))
        floor = plan.bytes_per_step(ready.dtype) / bandwidth
        floor /= settings.shards
        rate = processor.sample_rate if isinstance(processor, Speaks) else None
        show("Timing the first output")
        first = time_first_output(client, make, repeats)
        rows = []
        for batch in workload.batches:
            show(f"Timing batch {batch}")
            step = time_step(client, make, batch, steps, repeats)
            speed = samples_per_second(client, make, batch, steps, repeats) / rate if rate else None
            rows.append(BatchResult(batch, step * 1e3, batch / step, floor / step, speed))
        return Result(
            **vars(describe_subject(model, plan, ready)),
            unit="frame" if rate else "token",
            bandwidth_gb_s=bandwidth / 1e9,
            floor_ms=floor * 1e3,
            first_output_ms=first * 1e3,
            batches=tuple(rows),
            stats=client.inspect(),
        )


def _require_room(request: Request, batch: int, limits: Limits) -> None:
    """Requests that wait for pages would be timed as a batch that never ran."""
    pages = batch * -(-(len(request.prompt) + request.max_outputs) // limits.page_size)
    if pages > limits.pages:
        raise InvalidRequest(
            f"a batch of {batch} does not fit the KV pool of {limits.pages * limits.page_size} tokens; "
            f"pass --kv-tokens {pages * limits.page_size}"
        )


def time_first_output(client: Client, make: RequestMaker, repeats: int) -> float:
    """Seconds from the text, through the processor, to the first output in the caller's hands."""

    def measure() -> float:
        client.inspect()  # Waits until the device has finished with the request before.
        begun = time.perf_counter()
        with closing(client.stream(make(8, streamed=True))) as outputs:
            next(outputs)
            return time.perf_counter() - begun

    return _median(measure, FIRST_OUTPUTS * repeats)


def time_step(client: Client, make: RequestMaker, batch: int, steps: int, repeats: int) -> float:
    """Seconds of one decode step, without the codec."""

    def undecoded(outputs: int) -> float:
        return _run_together(client, [replace(make(outputs), decode=False) for _ in range(batch)])[0]

    whole = _median(lambda: undecoded(steps + 1), repeats)
    decoding = whole - _median(lambda: undecoded(1), repeats)
    # Noise in a long prompt's time can hide a few steps. Then the prompt counts too, which never flatters.
    return (decoding if decoding > 0 else whole) / steps


def samples_per_second(client: Client, make: RequestMaker, batch: int, frames: int, repeats: int) -> float:
    """Of whole streamed requests."""

    def measure() -> float:
        seconds, outputs = _run_together(client, [make(frames, streamed=True) for _ in range(batch)])
        return sum(len(o.signal) for o in outputs if o.signal is not None) / seconds

    return _median(measure, repeats)


def _median(measure: Callable[[], float], repeats: int) -> float:
    measure()  # Compiles and captures.
    return statistics.median(measure() for _ in range(repeats))


def _run_together(client: Client, requests: Sequence[Request]) -> tuple[float, list[Output]]:
    with ExitStack() as stack:
        begun = time.perf_counter()
        handles = [stack.enter_context(closing(client.submit(request))) for request in requests]
        outputs = [Output.join(list(handle.outputs())) for handle in handles]
        return time.perf_counter() - begun, outputs
