"""Frames to audio, chunk by chunk, with state for each stream."""
