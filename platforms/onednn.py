"""Bounds what oneDNN, which runs torch's GELU and 16-bit products on the CPU, keeps for each shape."""

import os

_SHAPES = "16"
"""Enough for the products of a decode step, which would be three times slower with no cache."""


def limit_shape_caches() -> None:
    """By default two caches keep code for 1,024 shapes each, and their entries pin freed heap between them.

    Pictures, clips and prompts bring ever new shapes, so a worker would grow by hundreds of megabytes.
    torch has no call for this. The variables are read once, at the first op that uses oneDNN.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, _SHAPES)
