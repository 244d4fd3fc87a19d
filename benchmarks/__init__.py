"""Reproduces docs/performance.md, with the peers in the same run. It is no part of the package."""
