"""One server's Prometheus metrics. No label holds anything that a client chose."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from omnihal.runtime.messages import Stats

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._stats: Stats | None = None

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="omnihal", registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, namespace="omnihal", registry=registry, buckets=_SECONDS)

        self.ready = Gauge("omnihal_ready", "1 while requests are taken.", registry=registry)
        self.asleep = Gauge("omnihal_asleep", "1 while the model is asleep.", registry=registry)
        self.admitted = Gauge("omnihal_requests_admitted", "Places taken, running or not.", registry=registry)
        self.ended = counter("requests", "Admitted requests, by how they ended.", "outcome")
        self.rejected = counter("requests_rejected", "Requests that were not admitted.", "reason")
        self.underruns = counter("underruns", "Times that a stream's audio came after the last ran out.")
        self.restarts = counter("worker_restarts", "Times that the worker was started again.")
        self.first_output = seconds("first_output_seconds", "From admission to the first output.")
        self.duration = seconds("request_seconds", "From admission to the end, of completed requests.")
        for outcome in ("completed", "cancelled", "invalid", "failed"):
            self.ended.labels(outcome)
        for reason in ("queue_full", "not_ready"):
            self.rejected.labels(reason)
        registry.register(self)

    def render(self, stats: Stats | None) -> bytes:
        self._stats = stats
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The engine's figures, for the registry."""
        if (stats := self._stats) is None:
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
        ):
            yield CounterMetricFamily(f"omnihal_{name}", meaning, value)
