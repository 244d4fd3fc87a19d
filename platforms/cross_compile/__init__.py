"""Compiles every Triton kernel for a card that this machine need not have. Nothing runs."""
