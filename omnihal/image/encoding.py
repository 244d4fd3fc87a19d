"""Turns a model's output into an image, and an image into the bytes of a file."""

import io
import zlib
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Format = Literal["png", "jpeg", "webp"]

DEFAULT_QUALITY = 95


def to_image(pixels: NDArray[np.float32]) -> Image.Image:
    """From [3, H, W], where -1 is black and 1 is white."""
    levels = np.rint(255 * np.clip(pixels / 2 + 0.5, 0, 1)).astype(np.uint8)
    return Image.merge("RGB", [Image.fromarray(plane) for plane in levels])


def encode_image(image: Image.Image, format: Format, quality: int | None = None) -> bytes:
    """`quality` is from 0 to 100. PNG loses nothing, and has no use for it."""
    file = io.BytesIO()
    if format == "png":
        # On a photo, runs alone compress as well as zlib's default search, in a third of the time.
        image.save(file, format, compress_type=zlib.Z_RLE)
    else:
        image.save(file, format, quality=DEFAULT_QUALITY if quality is None else quality)
    return file.getvalue()
