"""The boundary check: only `platforms/` knows hardware, and only the layers above `runtime/` know models."""

import os
from collections.abc import Iterator
from pathlib import Path

from ci.boundary.hardware import hardware_uses
from ci.boundary.model_names import model_names
from ci.boundary.violation import Violation

_FOLDERS = ("omnihal", "models", "runtime", "platforms")


def sources(root: Path) -> Iterator[str]:
    """Each file once: the links in omnihal/ are not followed."""
    for top in _FOLDERS:
        for folder, _, names in sorted(os.walk(root / top)):
            yield from (
                Path(folder, n).relative_to(root).as_posix() for n in sorted(names) if n.endswith(".py")
            )


def check_source(path: str, source: str) -> list[Violation]:
    """`path` is relative to the root, and decides which rules apply."""
    layer = path.split("/")[0]
    found: set[Violation] = set()
    if layer != "platforms":
        found.update(hardware_uses(path, source))
    if layer in ("platforms", "runtime"):
        found.update(model_names(path, source))
    return sorted(found)
