"""Checks for a checkout. The matrix is read before any install, so it needs only the standard library."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
