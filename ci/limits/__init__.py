"""Feeds each limit in docs/limits.md an input past it, under caps on memory and time."""
