"""Times each stage of a picture."""

import random
import statistics
import string
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import astuple, dataclass, replace

from omnihal.bench.arithmetic import operations, product_rate
from omnihal.bench.bandwidth import read_bandwidth
from omnihal.bench.subject import Subject, describe_subject
from omnihal.image.encoding import encode_image, to_image
from omnihal.models.protocols import Draws, as_painter
from omnihal.models.protocols.image import ImageOptions
from omnihal.models.transformer import TransformerConfig
from omnihal.plan import Plan
from omnihal.platforms import Platform, open_platform
from omnihal.runtime.diffusion_request import DiffusionRequest
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.limits import Limits
from omnihal.runtime.messages import Stats
from omnihal.runtime.worker.client import Client

THOUGHT_TOKENS = 61
_SAMPLE_SECONDS = 0.002


@dataclass(frozen=True)
class Drawing:
    """The defaults are those of the 8-step adapter."""

    size: tuple[int, int] = (1024, 1024)
    steps: int = 8
    cfg_scale: float = 1.0
    think: bool = False
    prompt_tokens: int = 340
    """With the system message, which is the least that a prompt has."""

    def request(self, processor: Draws, limits: Limits | None) -> Callable[[], DiffusionRequest]:
        """Makes requests with random prompts. A thought has a fixed length."""
        options = ImageOptions(size=self.size, steps=self.steps, cfg_scale=self.cfg_scale, think=self.think)
        shortest = len(processor.drawing("0", options, limits).prefixes[0])
        digits, draw = max(self.prompt_tokens - shortest + 1, 1), random.Random(0)  # A token each.

        def make() -> DiffusionRequest:
            request = processor.drawing("".join(draw.choices(string.digits, k=digits)), options, limits)
            if (thought := request.thought) is None:
                return request
            if thought.max_outputs < THOUGHT_TOKENS:
                raise InvalidRequest(
                    f"a thought of {THOUGHT_TOKENS} tokens does not fit; raise max_context and kv_tokens"
                )
            return replace(
                request, thought=replace(thought, max_outputs=THOUGHT_TOKENS, stop_ids=frozenset())
            )

        return make


@dataclass(frozen=True)
class StageTimes:
    """In seconds. The first three make up the picture."""

    prefill: float
    think: float
    """From the first token of the thought to its last."""
    denoise: float
    picture: float
    encode: float


@dataclass(frozen=True)
class Figure:
    ms: float
    floor_ms: float
    share_of_floor: float


@dataclass(frozen=True)
class PictureResult(Subject):
    drawing: Drawing
    bandwidth_gb_s: float
    product_tflop_s: float
    prefill: Figure
    think_token: Figure | None
    denoise_step: Figure
    denoise: Figure
    picture: Figure
    encode_ms: float
    memory_gib: float
    """How far the free memory of the first device fell, less the KV pool."""
    pool_gib: float
    stats: Stats


def time_stages(client: Client, make: Callable[[], DiffusionRequest], repeats: int) -> StageTimes:
    """The median of each."""
    runs = [astuple(_draw(client, make)) for _ in range(repeats)]
    return StageTimes(*map(statistics.median, zip(*runs, strict=True)))


def prefill_operations(stack: TransformerConfig, request: DiffusionRequest) -> float:
    return sum(operations(stack, len(prefix), len(prefix) / 2) for prefix in request.prefixes)


def denoise_operations(stack: TransformerConfig, request: DiffusionRequest, cfg_parallel: int = 1) -> float:
    """Of the rank that runs the most branches."""
    branches = (branch for step in request.steps for branch in step.branches[::cfg_parallel])
    return sum(operations(stack, request.tokens, request.tokens + len(request.prefixes[b])) for b in branches)


def run_picture_benchmark(
    model: str, plan: Plan, drawing: Drawing, repeats: int, show: Callable[[str], None]
) -> PictureResult:
    processor, settings = as_painter(plan.processor), plan.settings
    drawing.request(processor, None)()  # Its checks come before the download.
    plan, platform = plan.download(), open_platform(settings.device, settings.simulate)
    show(f"Loading {model}")
    free = platform.memory().free
    with closing(plan.start()) as client:
        ready = client.ready
        make = drawing.request(processor, ready.limits)
        show("Drawing untimed")
        _draw(client, make)  # Compiles and captures.
        platform.release_memory()
        taken = free - _least_free(platform, lambda: _draw(client, make))
        show("Timing the stages")
        times = time_stages(client, make, repeats)
        bandwidth, rate = read_bandwidth(platform), product_rate(platform, ready.dtype)
        stats = client.inspect()

    def figure(seconds: float, floor: float, count: int = 1) -> Figure:
        floor /= settings.tensor_parallel
        return Figure(seconds * 1e3 / count, floor * 1e3 / count, floor / seconds)

    request, tokens = make(), THOUGHT_TOKENS - 1
    prefill = prefill_operations(processor.denoiser_stack, request) / rate
    think = drawing.think * tokens * plan.bytes_per_step(ready.dtype) / bandwidth
    denoise = denoise_operations(processor.denoiser_stack, request, settings.cfg_parallel) / rate
    return PictureResult(
        **vars(describe_subject(model, plan, ready)),
        drawing=replace(drawing, prompt_tokens=len(request.prefixes[0])),
        bandwidth_gb_s=bandwidth / 1e9,
        product_tflop_s=rate / 1e12,
        prefill=figure(times.prefill, prefill),
        think_token=figure(times.think, think, tokens) if drawing.think else None,
        denoise_step=figure(times.denoise, denoise, drawing.steps),
        denoise=figure(times.denoise, denoise),
        picture=figure(times.picture, prefill + think + denoise),
        encode_ms=times.encode * 1e3,
        memory_gib=max(taken - ready.pool_bytes, 0) / 2**30,
        pool_gib=ready.pool_bytes / 2**30,
        stats=stats,
    )


def _draw(client: Client, make: Callable[[], DiffusionRequest]) -> StageTimes:
    client.inspect()  # Waits until the device has finished with the request before.
    came: dict[str, list[float]] = {"think": [], "prefill": [], "denoise": []}
    begun = time.perf_counter()
    for progress in client.denoise(make()):
        came[progress.stage].append(time.perf_counter())
    assert progress.sample is not None
    encode_image(to_image(progress.sample), "png")
    encoded, (prefilled,), drawn = time.perf_counter(), came["prefill"], came["denoise"][-1]
    think = came["think"][-1] - came["think"][0] if came["think"] else 0
    return StageTimes(prefilled - begun - think, think, drawn - prefilled, drawn - begun, encoded - drawn)


def _least_free(platform: Platform, work: Callable[[], object]) -> int:
    least = platform.memory().free
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while wait([running], _SAMPLE_SECONDS).not_done:
            least = min(least, platform.memory().free)
        running.result()
    return min(least, platform.memory().free)
