"""What a run's requests add up to."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

SHORTEST_GAP = 0.001  # Below this, a gap is one chunk that the network delivered in two parts.
BEHIND_SECONDS = 0.02


@dataclass(frozen=True)
class Trace:
    """One request. Times are in seconds from the start of the run."""

    due: float
    outputs: tuple[tuple[float, float], ...]
    """When each piece came, and its seconds of audio or its tokens."""
    ended: float
    status: int | None
    problem: str | None

    @property
    def refused(self) -> bool:
        return self.status in (429, 503)

    @property
    def amount(self) -> float:
        return sum(amount for _, amount in self.outputs)


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p95: float
    p99: float


@dataclass(frozen=True)
class Underruns:
    count: int
    requests: int
    seconds: float


@dataclass(frozen=True)
class Row:
    rate: float
    sent: int
    completed: int
    seconds: float
    """From the start until the last request ended. The three throughputs count completed requests."""
    first_output_ms: Percentiles | None
    requests_per_second: float
    audio_seconds_per_second: float | None
    tokens_per_second: float | None
    underruns: Underruns | None
    refusals: dict[str, int]
    failures: dict[str, int]
    generator_lag_ms: float
    generator_fell_behind: bool


def percentiles(values: Iterable[float]) -> Percentiles | None:
    """By nearest rank, so each is a value that was seen."""
    if not (ranked := sorted(values)):
        return None
    return Percentiles(*(ranked[math.ceil(len(ranked) * share / 100) - 1] for share in (50, 95, 99)))


def gaps(outputs: Sequence[tuple[float, float]]) -> list[float]:
    """The silences of a player that starts at the first audio, and goes on as soon as more comes."""
    found, dry_at = [], outputs[0][0] if outputs else 0.0
    for came, seconds in outputs:
        if came - dry_at >= SHORTEST_GAP:
            found.append(came - dry_at)
        dry_at = max(dry_at, came) + seconds
    return found


def summarise(rate: float, traces: Sequence[Trace], speech: bool, lag: float) -> Row:
    """A request that fails in mid-stream still counts for first output and underruns."""
    completed = [trace for trace in traces if trace.problem is None]
    seconds = max(trace.ended for trace in traces)
    made = sum(trace.amount for trace in completed) / seconds
    silences = [gaps(trace.outputs) for trace in traces] if speech else []
    underruns = Underruns(sum(map(len, silences)), sum(map(bool, silences)), sum(map(sum, silences)))
    return Row(
        rate=rate,
        sent=len(traces),
        completed=len(completed),
        seconds=seconds,
        first_output_ms=percentiles((t.outputs[0][0] - t.due) * 1e3 for t in traces if t.outputs),
        requests_per_second=len(completed) / seconds,
        audio_seconds_per_second=made if speech else None,
        tokens_per_second=None if speech else made,
        underruns=underruns if speech else None,
        refusals=_causes(trace for trace in traces if trace.refused),
        failures=_causes(trace for trace in traces if not trace.refused),
        generator_lag_ms=lag * 1e3,
        generator_fell_behind=lag > BEHIND_SECONDS,
    )


def _causes(traces: Iterable[Trace]) -> dict[str, int]:
    return dict(Counter(trace.problem for trace in traces if trace.problem).most_common())
