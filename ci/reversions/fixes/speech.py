"""Fixes in speech and audio."""

from ci.reversions.fix import Fix

FIXES: tuple[Fix, ...] = ()
