"""Fixes in the platforms and their boundary."""

from ci.reversions.fix import Fix

FIXES: tuple[Fix, ...] = ()
