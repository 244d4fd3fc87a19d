"""Denoising a sample over the KV pages of its prompts."""
