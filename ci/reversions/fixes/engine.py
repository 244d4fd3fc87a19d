"""Fixes in the engine."""

from ci.reversions.fix import Fix

FIXES: tuple[Fix, ...] = ()
