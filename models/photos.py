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
from PIL.TiffImagePlugin import TiffImageFile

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
_ZERO_IS_WHITE = 0
_QUIET = threading.Lock()


def read_photo(source: object, name: str) -> Image.Image:
    """A new image in mode RGB, with no metadata. Errors call it `name`."""
    if isinstance(source, str | os.PathLike):
        path, source = os.fsdecode(source), read_user_file(source, name, _KINDS, MOST_BYTES)
        name = f"{name} {path!r}"
    if not isinstance(source, bytes | bytearray | memoryview | Image.Image):
        raise InvalidRequest(f"{name} must be {_KINDS}, not {type(source).__name__}")
    try:
        image = source if isinstance(source, Image.Image) else _open(bytes(source), name)
        if not 0 < image.width * image.height <= MOST_PIXELS:
            raise InvalidRequest(f"{name} is {image.width}x{image.height}; give 1 to {MOST_PIXELS:,} pixels")
        # A TIFF's tags are read as it loads, and a caller's image may be loading in another thread too.
        with _quiet() if image is source or image.format == "TIFF" else nullcontext():
            image.load()
        shown, turn = _in_srgb(image), _turn(image)
    except (InvalidRequest, MemoryError):
        raise
    except Image.DecompressionBombError as error:  # Its readers of TIFF, WebP and GIF have their own limit.
        raise InvalidRequest(f"{name} has more pixels than Pillow reads in its format; resize it") from error
    except Exception as error:  # Pillow's parsers raise a dozen kinds.
        if isinstance(source, Image.Image):
            raise InvalidRequest(f"{name}: its file is closed or damaged; pass its path") from error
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
        image = _in_eight_bits(image)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "CMYK" if image.mode == "CMYK" else "RGB"
    if image.has_transparency_data:
        image = _in_mode(image, f"{mode}A")
        alpha = image.getchannel("A")
    image = _in_mode(image, mode)
    if profile:
        with suppress(ImageCms.PyCMSError):  # A viewer ignores one that is broken, or is for other channels.
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image = _in_mode(image, "RGB")
    if alpha is None:
        return image
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=alpha)
    return white


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, where this scales."""
    levels, tags = np.array(grey, np.float32), grey.tag_v2 if isinstance(grey, TiffImageFile) else {}
    np.nan_to_num(levels, copy=False, posinf=0)
    if grey.mode.startswith("I;16") or grey.format == "PNG":
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    else:  # 32 bits have no customary white, so only the values tell.
        peak = float(levels.max())
        white = next((usual for usual in (1, 255, 65535) if peak <= 2 * usual), peak)
    clear = levels == grey.info["transparency"] if "transparency" in grey.info else False
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _ZERO_IS_WHITE:
        np.subtract(white, levels, out=levels)
    levels *= 255 / white
    np.copyto(levels, 255, where=clear)
    return Image.fromarray(levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8))
