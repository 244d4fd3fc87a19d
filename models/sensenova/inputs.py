"""Input images, at the sizes that the model takes them."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from omnihal.models.photos import MOST_IMAGES, OpenPhoto, SharedPhoto
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.tokens import Ints

MOST_GIVEN_PIXELS = 1_000_000_000
"""Of a request's photos together, as they come."""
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
    """[rows, columns]: each token's key in the prefix cache, from a hash of all the pixels."""
    given_size: tuple[int, int]


class _Sizing(NamedTuple):
    step: int
    least: int
    enlarge: bool
    photos: int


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
    if (count := len(sources)) > MOST_IMAGES:
        raise InvalidRequest(f"there are {count} images; the most is {MOST_IMAGES}")
    sizing = _Sizing(step, least, enlarge, count)
    photos = [each if isinstance(each, SharedPhoto) else SharedPhoto(each) for each in sources]
    unread = {
        photo: _open(photo.source, f"image {number}" if count > 1 else "the image")
        for number, photo in enumerate(photos, 1)
        if sizing not in photo.inputs
    }
    if (pixels := sum(math.prod(each.size) for each in unread.values())) > MOST_GIVEN_PIXELS:
        raise InvalidRequest(
            f"the images have {pixels:,} pixels together; the most is {MOST_GIVEN_PIXELS:,}, so resize them"
        )
    for photo, opened in unread.items():
        with photo.lock:
            if sizing not in photo.inputs:
                photo.inputs[sizing] = _sized(opened.read(), sizing)
    return [photo.inputs[sizing] for photo in photos]


def _open(source: object, name: str) -> OpenPhoto:
    photo = OpenPhoto(source, name)
    if max(size := photo.size) > _MOST_ASPECT * min(size):
        raise InvalidRequest(
            f"{name} is {size[0]}x{size[1]}; one side may be at most {_MOST_ASPECT} times the other"
        )
    return photo


def _sized(photo: Image.Image, sizing: _Sizing) -> Input:
    (step, least, enlarge, count), given = sizing, photo.size
    if enlarge:
        area = max(SMALLEST_TO_EDIT, 2 * LARGEST_INPUT // max(count, 2))
        photo = photo.resize(fit(given, step, area, area), Image.Resampling.LANCZOS)
    width, height = fit(photo.size, step, least, min(LARGEST_INPUT, ALL_INPUTS // count))
    pixels = np.asarray(photo.resize((width, height), Image.Resampling.BICUBIC))
    digest = hashlib.shake_128(hashlib.sha256(pixels.data).digest()).digest(8 * width * height // step**2)
    return Input(pixels, np.frombuffer(digest, np.int64).reshape(height // step, -1), given)
