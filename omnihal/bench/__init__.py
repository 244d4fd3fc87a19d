"""Latency and throughput of the whole engine, timed from the caller's side."""

from omnihal.bench.benchmark import Workload, run_benchmark

__all__ = ["Workload", "run_benchmark"]
