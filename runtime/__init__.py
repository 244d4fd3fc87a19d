"""The engine: scheduling, KV pages, graphs, sampling, outputs, weights and workers. It names no model."""
