"""Writes an image to a file."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from PIL import Image

from omnihal.image.encoding import Format, encode_image
from omnihal.output_file import OutputFile, check_output_path, reported

SUFFIXES: dict[str, Format] = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}


@contextmanager
def image_writer(path: str | os.PathLike[str]) -> Iterator[Callable[[Image.Image], None]]:
    """Fails at once if the path cannot be written. The block writes one image, in the suffix's format."""
    target = check_output_path(path, SUFFIXES)

    def write(image: Image.Image) -> None:
        data = encode_image(image, SUFFIXES[target.suffix.lower()])
        with reported(target):
            output.file.write(data)

    with OutputFile(target) as output:
        yield write
