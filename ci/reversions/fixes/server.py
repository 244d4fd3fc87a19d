"""Fixes in the server."""

from ci.reversions.fix import Fix

FIXES: tuple[Fix, ...] = ()
