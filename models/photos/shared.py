"""The photos of a request, before any family has decoded them."""

import threading
from collections.abc import Hashable
from typing import Any

MOST_IMAGES = 16
PLACEHOLDER = "<image>"
"""Marks a photo's place in a prompt."""


class SharedPhoto:
    """A photo that several requests hold, and only the first decodes."""

    def __init__(self, source: object) -> None:
        self.source, self.lock = source, threading.Lock()
        self.inputs: dict[Hashable, Any] = {}
        """What the family has made of it, by the way that it was resized."""
