"""Pictures from a quantised model, in a process whose allocator is capped as on a smaller card."""

from typing import Any

import torch

from benchmarks.image import time_drawing
from benchmarks.ours import load, take_turn
from benchmarks.turn import Turn
from omnihal.bench.pictures import Drawing


def draw(turn: Turn, model: str, quantize: str, gib: float) -> None:
    """The cap holds from before the load. The KV pool is the one that `memory_fraction` gives under it."""
    tiny, fraction = turn.options.tiny, None
    counters: Any = torch.get_device_module(turn.options.device)
    if hasattr(counters, "set_per_process_memory_fraction"):
        fraction = min(gib * 2**30 / counters.mem_get_info()[1], 1.0)
        counters.set_per_process_memory_fraction(fraction)
    drawing = Drawing((64, 64) if tiny else (1024, 1024))
    with load(
        turn, "tiny-image" if tiny else model, quantize=quantize, memory_fraction=fraction, prefill_chunk=None
    ) as loaded:
        time_drawing(loaded, drawing, 1)
        take_turn(turn, loaded)
        figure = time_drawing(loaded, drawing, 5)  # Its operations would give the floor of 16 bits.
        turn.record(picture={"ms": figure["ms"], "stages_ms": figure["stages_ms"]})
        if fraction:
            peak = counters.max_memory_reserved()
            turn.record(memory={"cap": gib * 2**30, "peak": peak, "pool": loaded.client.ready.pool_bytes})
