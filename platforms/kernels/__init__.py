"""Kernels that several devices share. The Triton ones are in `platforms/triton/`."""
