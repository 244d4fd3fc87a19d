"""PyAV and soxr, which are imported only where they are used, so that wav and pcm work without them."""

import importlib
from typing import Any, Literal

from omnihal.runtime.errors import InvalidRequest


def library(name: Literal["av", "soxr"], purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InvalidRequest(f"{purpose} needs the {name} package: pip install {name}") from error
