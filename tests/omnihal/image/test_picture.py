"""A picture's pixels and its files."""

import errno
import io
import os

import numpy as np
import pytest
from PIL import Image

from omnihal import InvalidRequest, Picture
from omnihal.image.encoding import encode_image, to_image

PIXELS = np.random.default_rng(0).normal(0, 0.6, (3, 16, 24)).astype(np.float32)
PICTURE = Picture(to_image(PIXELS), PIXELS, "A long thought. " * 99, 7, 5)


def test_pixels_are_clamped_and_rounded_to_the_nearest_level():
    red = np.array([-3, -1, -0.997, -0.995, 0.001, 0.995, 0.997, 3], np.float32)
    image = to_image(np.stack([red, -np.ones_like(red), np.ones_like(red)])[:, None])
    assert (image.mode, image.size) == ("RGB", (8, 1))
    assert np.asarray(image)[0].tolist() == [[level, 0, 255] for level in (0, 0, 0, 1, 128, 254, 255, 255)]


@pytest.mark.parametrize(
    ("name", "format"), [("a.png", "PNG"), ("a.JPG", "JPEG"), ("a.jpeg", "JPEG"), ("a.webp", "WEBP")]
)
def test_the_suffix_picks_the_format(name, format, tmp_path):
    PICTURE.save(tmp_path / name)
    with Image.open(tmp_path / name) as image:
        assert (image.format, image.size, os.listdir(tmp_path)) == (format, (24, 16), [name])
        assert np.array_equal(image, PICTURE.image) == (format == "PNG")


@pytest.mark.parametrize("format", ["jpeg", "webp"])
def test_each_quality_counts_from_0_to_100(format):
    low, usual, high = (len(encode_image(PICTURE.image, format, quality)) for quality in (0, None, 100))
    assert low < usual < high


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a.png").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InvalidRequest, match=r"cannot write .*a\.png: No space left"):
        PICTURE.save(tmp_path / "a.png")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_it_prints_briefly_and_shows_in_a_notebook():
    assert repr(PICTURE).startswith("Picture(24x16, seed=7, thought='A long") and len(repr(PICTURE)) < 80
    assert np.array_equal(Image.open(io.BytesIO(PICTURE._repr_png_())), PICTURE.image)
