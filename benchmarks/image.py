"""omnihal's pictures: their times, their memory by torch's counters, and what sleep gives back."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.ours import Loaded, load, take_turn
from benchmarks.turn import Turn
from omnihal.bench.pictures import (
    THOUGHT_TOKENS,
    Drawing,
    denoise_operations,
    prefill_operations,
    time_stages,
)
from omnihal.bench.workload import REPEATS
from omnihal.models.protocols import as_painter
from omnihal.runtime.diffusion_request import DiffusionRequest


def draw(turn: Turn, model: str) -> None:
    tiny = turn.options.tiny
    side = 64 if tiny else 1024
    usual = Drawing((side, side))
    drawings = {
        "picture": (usual, 5),
        "guided": (replace(usual, steps=3 if tiny else 50, cfg_scale=4), 2),
        "large": (replace(usual, size=(2 * side, 2 * side)), REPEATS),
    }
    thinking = replace(usual, think=True, steps=1)
    with load(turn, "tiny-image" if tiny else model, max_batch=32, kv_tokens=5120) as loaded:
        for drawing in [thinking, *(replace(drawing, steps=2) for drawing, _ in drawings.values())]:
            time_stages(loaded.client, _maker(loaded, drawing), 1)
        counters: Any = torch.get_device_module(turn.options.device)
        if counts := hasattr(counters, "memory_reserved"):
            counters.empty_cache()  # Of what the kernels' first checks took.
        take_turn(turn, loaded)
        for name, (drawing, repeats) in drawings.items():
            turn.record(**{name: time_drawing(loaded, drawing, repeats)})
        turn.record(think=_time_thought(loaded, thinking))
        request = _maker(loaded, usual)()
        if counts:
            turn.record(memory=_peak(loaded, request, counters))
        for key, level in (("2", 2), ("1", 1), ("1_again", 1)):  # The last finds its host memory allocated.
            reserved = counters.memory_reserved if counts else lambda: 0
            turn.record(**{f"sleep_{key}": _sleep(loaded, request, level, reserved)})


def _maker(loaded: Loaded, drawing: Drawing) -> Callable[[], DiffusionRequest]:
    return drawing.request(as_painter(loaded.processor), loaded.client.ready.limits)


def time_drawing(loaded: Loaded, drawing: Drawing, repeats: int) -> dict[str, Any]:
    make, stack = _maker(loaded, drawing), as_painter(loaded.processor).denoiser_stack
    times, request = time_stages(loaded.client, make, repeats), make()
    return {
        "ms": times.picture * 1e3,
        "operations": prefill_operations(stack, request) + denoise_operations(stack, request),
        "stages_ms": {name: seconds * 1e3 for name, seconds in asdict(times).items()},
    }


def _time_thought(loaded: Loaded, drawing: Drawing) -> dict[str, float]:
    seconds = time_stages(loaded.client, _maker(loaded, drawing), REPEATS).think / (THOUGHT_TOKENS - 1)
    return {
        "ms": seconds * 1e3,
        "bytes": loaded.bytes_per_step(1, drawing.prompt_tokens + THOUGHT_TOKENS / 2),
    }


def _pixels(loaded: Loaded, request: DiffusionRequest) -> NDArray[np.float32]:
    (last,) = deque(loaded.client.denoise(request), maxlen=1)
    loaded.client.inspect()  # Waits for the device.
    assert last.sample is not None
    return last.sample


def _peak(loaded: Loaded, request: DiffusionRequest, counters: Any) -> dict[str, int]:
    """Bytes beside the pool."""
    counters.empty_cache()
    counters.reset_peak_memory_stats()
    _pixels(loaded, request)
    pool = loaded.client.ready.pool_bytes
    allocated, reserved = counters.max_memory_allocated(), counters.memory_reserved()
    return {"allocated": allocated - pool, "reserved": reserved - pool, "pool": pool}


def _sleep(
    loaded: Loaded, request: DiffusionRequest, level: int, reserved: Callable[[], int]
) -> dict[str, Any]:
    before, awake = _pixels(loaded, request), reserved()
    begun = time.perf_counter()
    loaded.client.sleep(level)
    slept, asleep = time.perf_counter(), reserved()
    loaded.client.wake()
    woke = time.perf_counter()
    return {
        "awake_bytes": awake,
        "asleep_bytes": asleep,
        "sleep_s": slept - begun,
        "wake_s": woke - slept,
        "equal": np.array_equal(before, _pixels(loaded, request)),
    }
