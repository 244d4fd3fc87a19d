"""Fixes in the reading of checkpoints, adapters, prompts and photos."""

from ci.reversions.fix import Fix

FIXES: tuple[Fix, ...] = ()
