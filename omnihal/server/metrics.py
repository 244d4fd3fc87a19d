"""One server's Prometheus metrics. No label holds anything that a client chose."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, zip_longest
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from omnihal.runtime.messages import Stats

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class ServerMetrics:
    """With several models, each one's own figures have its name as the label `model`."""

    def __init__(self, models: Mapping[str, "Metrics"]) -> None:
        self._models, self._registry = models, CollectorRegistry()
        named: dict[str, Any] = {"namespace": "omnihal", "registry": self._registry}
        self.ready = Gauge("ready", "1 while requests are taken.", **named)
        self.asleep = Gauge("asleep", "1 while the model is asleep.", **named)
        self.restarts = Counter("worker_restarts", "Times that the worker was started again.", **named)

    def render(self, stats: Sequence[Stats]) -> bytes:
        """`stats` has one for each model, or none."""
        for metrics, own in zip_longest(self._models.values(), stats):
            metrics.stats = own
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for name, metrics in self._models.items():
            label = {"model": name} if len(self._models) > 1 else {}
            for family in metrics.registry.collect():
                samples = [sample._replace(labels=label | sample.labels) for sample in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples += samples
        yield from self._registry.collect()
        yield from families.values()


class Metrics:
    """One model's."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.stats: Stats | None = None

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="omnihal", registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, namespace="omnihal", registry=registry, buckets=_SECONDS)

        self.admitted = Gauge("omnihal_requests_admitted", "Places taken, running or not.", registry=registry)
        self.ended = counter("requests", "Admitted requests, by how they ended.", "outcome")
        self.rejected = counter("requests_rejected", "Requests that were not admitted.", "reason")
        self.underruns = counter("underruns", "Times that a stream's audio came after the last ran out.")
        self.first_output = seconds("first_output_seconds", "From admission to the first output.")
        self.duration = seconds("request_seconds", "From admission to the end, of completed requests.")
        for outcome in ("completed", "cancelled", "invalid", "failed"):
            self.ended.labels(outcome)
        for reason in ("queue_full", "not_ready"):
            self.rejected.labels(reason)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """The engine's figures, for the registry."""
        if (stats := self.stats) is None:
            return
        for name, meaning, value in (
            ("requests_running", "Sequences in the engine's batch.", stats.running),
            ("requests_waiting", "Sequences in the engine's queue.", stats.waiting),
            ("free_pages", "KV pages that are free, or hold only a cached prefix.", stats.free_pages),
            ("total_pages", "KV pages in the pool.", stats.total_pages),
            ("fallbacks", "Kernels and graphs that failed and gave way.", len(stats.fallbacks)),
        ):
            yield GaugeMetricFamily(f"omnihal_{name}", meaning, value)
        for name, meaning, value in (
            ("graph_replays", "Steps that replayed a graph.", stats.graph_replays),
            ("eager_decode_steps", "Decode steps that ran with no graph.", stats.eager_decode_steps),
            ("preemptions", "Times that a request gave up its pages.", stats.preemptions),
            ("cached_tokens", "Prompt tokens that came from the prefix cache.", stats.cached_tokens),
            ("restored_tokens", "Of those, from the host tier or another engine.", stats.restored_tokens),
            ("prompt_tokens", "Prompt tokens, cached or not.", stats.prompt_tokens),
            ("generated_tokens", "Tokens of text, and frames of speech.", stats.generated_tokens),
            ("drafted_tokens", "Drafts that a step has checked.", stats.drafted_tokens),
            ("accepted_tokens", "Drafts that were right.", stats.accepted_tokens),
        ):
            yield CounterMetricFamily(f"omnihal_{name}", meaning, value)
        gaps = stats.inter_token_seconds
        bounds = [str(float(bound)) for bound in gaps.bounds] + ["+Inf"]
        yield HistogramMetricFamily(
            "omnihal_inter_token_seconds",
            "From each of a request's tokens to the next, in the engine.",
            list(zip(bounds, accumulate(gaps.counts), strict=True)),
            gaps.total,
        )
