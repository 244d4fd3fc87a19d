"""Latency and throughput, timed from the caller's side: of the engine (`benchmark`) or a server (`load`)."""
