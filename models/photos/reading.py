"""Opens a photo, and then decodes it."""

import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from PIL import ExifTags, Image, ImageOps

from omnihal.models.photos.bounds import MOST_EXIF_BYTES, BoundedFile, Excess
from omnihal.models.photos.colours import in_srgb
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.user_file import read_user_file

Photo = str | os.PathLike | bytes | Image.Image

MOST_BYTES = 256 * 2**20
MOST_PIXELS = 250_000_000

_KINDS = "a path, the bytes of a file, or a Pillow image"
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF")
"""Pillow's names. The last two need a plugin. None of these runs another program, as EPS does."""
_HEIF_OR_AVIF = re.compile(rb"....ftyp(hei[cmsx]|hev[cmsx]|m[is]f1|avi[fs])", re.DOTALL)
_UPRIGHT = 1
_QUIET = threading.Lock()


class OpenPhoto:
    """Only its header has been read, so its size can be refused at no cost. Errors call it `name`."""

    def __init__(self, source: object, name: str) -> None:
        if isinstance(source, str | os.PathLike):
            path, source = os.fsdecode(source), read_user_file(source, name, _KINDS, MOST_BYTES)
            name = f"{name} {path!r}"
        if not isinstance(source, bytes | bytearray | memoryview | Image.Image):
            raise InvalidRequest(f"{name} must be {_KINDS}, not {type(source).__name__}")
        self.name, self._borrowed = name, isinstance(source, Image.Image)
        with self._failures_named():
            image = source if isinstance(source, Image.Image) else _open(bytes(source), name)
        self._undecoded = [image]  # `read` takes it, so that its pixels go as soon as they are converted.
        self.size = width, height = image.size
        """As it is stored, which may be on its side."""
        if not 0 < width * height <= MOST_PIXELS:
            raise InvalidRequest(f"{name} is {width}x{height}; give 1 to {MOST_PIXELS:,} pixels")

    def read(self) -> Image.Image:
        """A new image in mode RGB, with no metadata. Call it once."""
        image = self._undecoded.pop()
        with self._failures_named():
            # A TIFF's tags are read as it loads, and a caller's image may be loading in another thread too.
            with _quiet() if self._borrowed or image.format == "TIFF" else nullcontext():
                image.load()
            orientation, shown = self._orientation(image), in_srgb(image)
        if shown is image and self._borrowed:
            shown = shown.copy()
        del image
        # `exif_transpose` writes out again whatever EXIF is in `info`, and fails on some cameras' tags.
        shown.info = {}
        if orientation != _UPRIGHT:
            shown.getexif()[ExifTags.Base.Orientation] = orientation
            ImageOps.exif_transpose(shown, in_place=True)
        return shown

    def _orientation(self, image: Image.Image) -> int:
        with _quiet(), suppress(Exception):  # A viewer shows a photo whose EXIF is broken.
            if not self._borrowed and "exif" in image.info:
                image.info["exif"] = image.info["exif"][:MOST_EXIF_BYTES]
            return int(image.getexif().get(ExifTags.Base.Orientation, _UPRIGHT))
        return _UPRIGHT

    @contextmanager
    def _failures_named(self) -> Iterator[None]:
        name = self.name
        try:
            yield
        except (InvalidRequest, MemoryError):
            raise
        except Excess as error:
            raise InvalidRequest(f"{name} has {error}; export it again as a plain JPEG or PNG") from None
        except Image.DecompressionBombError as error:  # TIFF, WebP and GIF have Pillow's own limit.
            raise InvalidRequest(
                f"{name} has more pixels than Pillow reads in its format; resize it"
            ) from error
        except Exception as error:  # Pillow's parsers raise a dozen kinds.
            if self._borrowed:
                raise InvalidRequest(f"{name}: its file is closed or damaged; pass its path") from error
            raise InvalidRequest(f"{name} is truncated or damaged ({error}); export it again") from error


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
            file = BoundedFile(data)
            with _quiet():
                image = opener(file, "")
                if image.format == "TIFF":  # Its load would read these groups of tags.
                    tags = image.getexif()
                    for group in (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo, ExifTags.IFD.Interop):
                        if group in tags:
                            tags.get_ifd(group)
            file.end_header()
            if file.jpeg_exif:
                image.info["exif"] = file.jpeg_exif
            return image
    if _HEIF_OR_AVIF.match(data):
        raise InvalidRequest(f"{name} is HEIC or AVIF, which this Pillow cannot read; export it as a JPEG")
    if data.startswith(b"version https://git-lfs"):
        raise InvalidRequest(f"{name} is only a Git LFS pointer; run git lfs pull there")
    raise InvalidRequest(f"{name} is not an image in a known format; use JPEG, PNG, WebP, TIFF, BMP or GIF")
