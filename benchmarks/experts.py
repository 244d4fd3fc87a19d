"""A mixture of experts: a step at batch 1 and at 32, and a prefill."""

from collections.abc import Callable
from functools import partial

from benchmarks.ours import Figure, load, measure_in_turn
from benchmarks.turn import Turn
from omnihal.bench.workload import TEXT_TOKENS


def steps(turn: Turn, model: str) -> None:
    tiny = turn.options.tiny
    with load(turn, "tiny-moe" if tiny else model, max_batch=32, kv_tokens=8192) as loaded:

        def batch(repeats: int) -> Figure:
            """It has no floor, since the routing decides how many experts a batch reads."""
            return {"ms": loaded.step(32, TEXT_TOKENS, repeats)["ms"]}

        measures: dict[str, Callable[[int], Figure]] = {
            "step_1": partial(loaded.step, 1, TEXT_TOKENS),
            "step_32": batch,
            "prefill": partial(loaded.prefill, 64 if tiny else 4096),
        }
        measure_in_turn(turn, loaded, measures)
