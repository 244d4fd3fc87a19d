"""Imports a package that may be missing, and tells that apart from one that is there and broken."""

import importlib
from types import ModuleType

from omnihal.platforms.errors import Error, describe


class BrokenImport(Error):
    """Its text follows the package's name in a message."""


def import_optional(name: str) -> ModuleType | None:
    """None where the module is not installed."""
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:  # A build for another torch or driver fails in any way.
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            return None
        raise BrokenImport(f"does not import ({describe(error)}); reinstall it") from error
