"""Brings an image of any mode, depth and profile into 8-bit sRGB."""

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms
from PIL.TiffImagePlugin import TiffImageFile

_ZERO_IS_WHITE = 0
_BAND_PIXELS = 2**22


def in_srgb(image: Image.Image) -> Image.Image:
    """Over white. The image itself if it needs no change."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "CMYK" if image.mode == "CMYK" else "RGB"
    transform, clear = None, image.has_transparency_data
    if profile:
        with suppress(ImageCms.PyCMSError):  # A viewer ignores one that is broken, or is for other channels.
            transform = ImageCms.buildTransform(
                io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
            )
    if image.mode == "RGB" and not (transform or clear):
        return image
    shown, rows = Image.new("RGB", image.size, "white"), max(_BAND_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):  # Each step makes a copy, and a whole photo's can be a gigabyte.
        band, alpha = image.crop((0, top, image.width, min(top + rows, image.height))), None
        if clear:
            band = _in_mode(band, f"{mode}A")
            alpha = band.getchannel("A")
        band = _in_mode(band, mode)
        shown.paste(transform.apply(band) if transform else _in_mode(band, "RGB"), (0, top), alpha)
    return shown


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
