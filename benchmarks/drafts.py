"""A step that checks four drafts, against a plain one."""

from contextlib import closing
from itertools import islice
from time import perf_counter
from unittest import mock

from benchmarks.ours import Figure, Loaded, load, take_turn
from benchmarks.turn import Turn
from omnihal.bench.requests import RequestMaker
from omnihal.bench.workload import REPEATS, TEXT_TOKENS
from omnihal.runtime.stages.autoregressive.sequence import SequenceState
from omnihal.runtime.stages.drafts.lookup import Lookup

DRAFTS = 4


def check(turn: Turn, model: str) -> None:
    """Random weights copy nothing, so the lookup is made to offer four drafts at every step."""
    name, search = "tiny-text" if turn.options.tiny else model, Lookup.chances

    def chances(lookup: Lookup, sequence: SequenceState, most: int) -> list[float]:
        search(lookup, sequence, most)
        return [1.0] * most

    sizes = {"max_batch": 1, "kv_tokens": 1024, "worker": "thread"}
    with (
        mock.patch.multiple(Lookup, chances=chances, guess=lambda *_: [0] * DRAFTS),
        load(turn, name, **sizes) as plain,
        load(turn, name, **sizes, draft="ngram", draft_tokens=DRAFTS) as drafting,
    ):
        _step(plain)
        _step(drafting)
        take_turn(turn, drafting)
        figures = {
            key: sorted((_step(loaded) for _ in range(REPEATS)), key=lambda each: each["ms"])[REPEATS // 2]
            for key, loaded in (("step", plain), ("check", drafting))
        }
        if (stats := drafting.client.inspect()).accepted_tokens or not stats.drafted_tokens:
            raise RuntimeError(
                "the outputs do not count the checks, since some drafts were right or none was checked"
            )
        turn.record(**figures, plain_steps=figures["check"]["ms"] / figures["step"]["ms"])


def _step(loaded: Loaded) -> Figure:
    """From one output to the next, with the host's part. The reply's last steps have fewer drafts."""
    make = RequestMaker(loaded.processor, TEXT_TOKENS, loaded.client.ready.limits.max_context)
    with closing(loaded.client.submit(make(2 + loaded.steps + DRAFTS, streamed=True))) as handle:
        times = [perf_counter() for _ in handle.outputs()]
    first, last = islice(times, 1, 2 + loaded.steps, loaded.steps)
    return {"ms": (last - first) / loaded.steps * 1e3}
