"""Reads a user's photo as a viewer shows it: upright, in sRGB, and over white."""

import io
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms

from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.user_file import read_user_file

Photo = str | os.PathLike | bytes | Image.Image

MOST_BYTES = 256 * 2**20
MOST_PIXELS = 250_000_000

_KINDS = "a path, the bytes of a file, or a Pillow image"
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF")
"""Pillow's names. The last two need a plugin. None of these runs another program, as EPS does."""
_HEIF_OR_AVIF = re.compile(rb"....ftyp(hei[cmsx]|hev[cmsx]|m[is]f1|avi[fs])", re.DOTALL)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation."""
_QUIET = threading.Lock()


def read_photo(source: object, name: str) -> Image.Image:
    """A new image in mode RGB, with no metadata. Errors call it `name`."""
    if isinstance(source, str | os.PathLike):
        name, source = (
            f"{name} ({os.fsdecode(source)[-200:]})",
            read_user_file(source, name, _KINDS, MOST_BYTES),
        )
    if not isinstance(source, bytes | bytearray | memoryview | Image.Image):
        raise InvalidRequest(f"{name} must be {_KINDS}, not {type(source).__name__}")
    try:
        image = source if isinstance(source, Image.Image) else _open(bytes(source), name)
        if not 0 < image.width * image.height <= MOST_PIXELS:
            raise InvalidRequest(
                f"{name} is {image.width}x{image.height}; resize it to between 1 and {MOST_PIXELS:,} pixels"
            )
        # A TIFF's tags are read as it loads, and a caller's image may be loading in another thread too.
        with _quiet() if image is source or image.format == "TIFF" else nullcontext():
            image.load()
        shown, turn = _in_srgb(image), _turn(image)
    except InvalidRequest:
        raise
    except Exception as error:  # Pillow's parsers raise a dozen kinds.
        raise InvalidRequest(f"{name} is truncated or damaged ({error}); export it again") from error
    shown = shown.transpose(turn) if turn is not None else shown.copy() if shown is image else shown
    shown.info = {}
    return shown


@contextmanager
def _quiet() -> Iterator[None]:
    """Pillow warns of flaws in metadata that a viewer passes over. The filters are the whole process's."""
    with _QUIET, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _open(data: bytes, name: str) -> Image.Image:
    """Reads only the header. `Image.open` would refuse a phone's 200 megapixels."""
    if not data:
        raise InvalidRequest(f"{name} is empty")
    if len(data) > MOST_BYTES:
        raise InvalidRequest(f"{name} is over {MOST_BYTES >> 20} MiB; save it as a JPEG, or smaller")
    Image.init()
    for opener, accepts in (Image.OPEN[format] for format in _FORMATS if format in Image.OPEN):
        # A plugin that lacks its library answers with a message.
        if accepts and (accepted := accepts(data[:16])) and not isinstance(accepted, str):
            with _quiet():
                return opener(io.BytesIO(data), "")
    if _HEIF_OR_AVIF.match(data):
        raise InvalidRequest(f"{name} is HEIC or AVIF, which this Pillow cannot read; export it as a JPEG")
    raise InvalidRequest(f"{name} is not an image in a known format; use JPEG, PNG, WebP, TIFF, BMP or GIF")


def _turn(image: Image.Image) -> Image.Transpose | None:
    with _quiet(), suppress(Exception):  # A viewer shows a photo whose EXIF is broken.
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _in_srgb(image: Image.Image) -> Image.Image:
    profile, alpha = image.info.get("icc_profile"), None
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    grey = Image.getmodebase(image.mode) == "L" and image.mode != "PA"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    mode = "L" if grey else "CMYK" if image.mode == "CMYK" else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    if profile:
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image = image if image.mode == "RGB" else image.convert("RGB")
    if alpha is None:
        return image
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=alpha)
    return white
