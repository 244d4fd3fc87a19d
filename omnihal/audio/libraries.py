"""Audio libraries, which are imported only where they are used, so that writing wav and pcm needs none."""

import importlib
from typing import Any, Literal

from omnihal.runtime.errors import InvalidRequest


def library(name: Literal["av", "silero_vad", "soxr"], purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InvalidRequest(f"{purpose} needs the {name} package: pip install {name}") from error
