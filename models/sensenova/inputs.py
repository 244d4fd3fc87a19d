"""Input images, at the sizes that the model takes them."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omnihal.models.photos import read_photo
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.rows import Ints

MOST_IMAGES = 16
LARGEST_INPUT = 2048**2
"""Pixels, as are the next three."""
ALL_INPUTS = 4096**2
SMALLEST_TO_READ = 256**2
SMALLEST_TO_EDIT = 512**2
_MOST_ASPECT = 200


@dataclass(frozen=True)
class Input:
    pixels: NDArray[np.uint8]
    """[height, width, 3]"""
    keys: Ints
    """[rows, columns]: a hash of the pixels, drawn out to a number for each of the model's rows."""
    given_size: tuple[int, int]


def fit(size: tuple[int, int], step: int, least: int, most: int) -> tuple[int, int]:
    """The nearest size of that shape whose sides are multiples of `step`, and whose area is in bounds."""
    width, height = (max(round(side / step), 1) * step for side in size)
    if width * height > most:
        shrink = math.sqrt(size[0] * size[1] / most)
        width, height = (max(math.floor(side / shrink / step), 1) * step for side in size)
    elif width * height < least:
        grow = math.sqrt(least / (size[0] * size[1]))
        width, height = (math.ceil(side * grow / step) * step for side in size)
    return width, height


def read_inputs(sources: Sequence[object], step: int, least: int, enlarge: bool = False) -> list[Input]:
    """`enlarge` first brings each to about the largest area, as the official edit script does."""
    from PIL.Image import Resampling

    if (count := len(sources)) > MOST_IMAGES:
        raise InvalidRequest(f"there are {count} images; the most is {MOST_IMAGES}")
    inputs = []
    for number, source in enumerate(sources, 1):
        name = f"image {number}" if count > 1 else "the image"
        photo = read_photo(source, name)
        if max(given := photo.size) > _MOST_ASPECT * min(given):
            raise InvalidRequest(
                f"{name} is {given[0]}x{given[1]}; one side may be at most {_MOST_ASPECT} times the other"
            )
        if enlarge:
            area = max(SMALLEST_TO_EDIT, 2 * LARGEST_INPUT // max(count, 2))
            photo = photo.resize(fit(given, step, area, area), Resampling.LANCZOS)
        width, height = fit(photo.size, step, least, min(LARGEST_INPUT, ALL_INPUTS // count))
        pixels = np.asarray(photo.resize((width, height), Resampling.BICUBIC))
        digest = hashlib.shake_128(hashlib.sha256(pixels.data).digest()).digest(8 * width * height // step**2)
        inputs.append(Input(pixels, np.frombuffer(digest, np.int64).reshape(height // step, -1), given))
    return inputs
