"""A long prefix that comes back from the host, against computing it."""

from contextlib import closing
from itertools import cycle
from statistics import median
from time import perf_counter

from benchmarks.ours import Figure, load, take_turn
from benchmarks.turn import Turn
from omnihal.bench.requests import RequestMaker
from omnihal.bench.workload import REPEATS
from omnihal.runtime.messages import Request
from omnihal.runtime.worker.client import Client


def restore(turn: Turn, model: str) -> None:
    """Two prompts take turns in a pool that holds one. The engine that computes them has no host tier."""
    name, prefix = ("tiny-text", 64) if turn.options.tiny else (model, 8192)
    sizes = {"max_batch": 1, "kv_tokens": prefix + 2}
    with (
        load(turn, name, **sizes) as plain,
        load(turn, name, **sizes, host_kv_tokens=3 * prefix, prefix_cache=True) as tiered,
    ):
        make = RequestMaker(plain.processor, prefix + 1, plain.client.ready.limits.max_context)
        requests = cycle([make(1), make(1)])

        def first_token(client: Client, cached: int | None) -> Figure:
            return {"ms": median(_seconds(client, next(requests), cached) for _ in range(2 * REPEATS)) * 1e3}

        first_token(plain.client, 0)
        first_token(tiered.client, None)
        take_turn(turn, tiered)
        computed, restored = first_token(plain.client, 0), first_token(tiered.client, prefix)
        turn.record(computed=computed, restored=restored, share=restored["ms"] / computed["ms"])


def _seconds(client: Client, request: Request, restored: int | None) -> float:
    before, begun = client.inspect().restored_tokens, perf_counter()
    with closing(client.stream(request)) as outputs:
        next(outputs)
    seconds, found = perf_counter() - begun, client.inspect().restored_tokens - before
    if restored not in (None, found):
        raise RuntimeError(f"{found} tokens came from the host, and not {restored}")
    return seconds
