"""Fails each allocation, capture, copy and collective of a short run on the simulator, one at a time."""
