"""Inputs to `image`."""

from typing import Any

import pytest

import omnihal
from tests.image_cases import TINY
from tests.stress.limits.caps import MIB, case, refused
from tests.stress.limits.files import gif, jpeg, png, tiff

pytestmark = pytest.mark.limits


def _photo(data: bytes, count: int = 1) -> dict[str, Any]:
    return {"images": [data] * count}


CASES = [
    case("A side of 8,224", "8192 a side", lambda: {"size": (8224, 32)}),
    case("4096x4128", "area of 4096x4096", lambda: {"size": (4096, 4128)}),
    case("4096x4096 in a context of 2,048", "context of 2048", lambda: {"size": (4096, 4096)}),
    case("An edit of two 2K photos in that", "context of 2048", lambda: _photo(jpeg(2048), 2)),
    case("1,001 steps", "1 to 1000", lambda: {"steps": 1001}),
    case("100 million characters", "characters", lambda: {"prompt": "a" * 10**8}),
    case("17 photos", "most is 16", lambda: _photo(jpeg(), 17)),
    case("A photo of 257 MiB", "256 MiB", lambda: _photo(bytes(257 * MIB))),
    case("A PNG of 10 billion pixels", "250,000,000", lambda: _photo(png(10**5, 10**5))),
    case("A PNG of 1x250,000,000", "200 times", lambda: _photo(png(1, 250_000_000))),
    case("16 PNGs of 225 million pixels", "together", lambda: _photo(png(15_000, 15_000), 16)),
    case("One such, cut at its last row", "truncated", lambda: _photo(png(15_000, 15_000, rows=14_999))),
    case("A PNG of a million chunks", "200,000 chunks", lambda: _photo(png(9, 9, *[b"prVt"] * 10**6))),
    case("A JPEG of 10,000 scans", "100 progressive", lambda: _photo(jpeg(8192, scans=10_000))),
    case("A JPEG of 10 million segments", "metadata", lambda: _photo(jpeg(segments=10**7))),
    case("A GIF whose frame is 65535x65535", "more pixels", lambda: _photo(gif(65_535))),
    case("A GIF with a comment of 50 MB", "metadata", lambda: _photo(gif(comment_blocks=200_000))),
    case("A TIFF of 5,000 tags on one MiB", "metadata|damaged", lambda: _photo(tiff(5000, MIB))),
]


@pytest.fixture(scope="module")
def model():
    with omnihal.load(TINY, device="cpu", max_context=2048) as model:
        yield model


@pytest.mark.parametrize(("says", "arguments"), CASES)
def test_image_refuses_and_serves_the_next_request(model, says, arguments):
    ordinary = {"prompt": "A fox.", "size": (32, 32), "steps": 1, "seed": 0}
    before, options = model.image(**ordinary).image, ordinary | arguments()
    with refused(says):
        model.image(**options)
    assert model.image(**ordinary).image == before
