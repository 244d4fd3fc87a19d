"""Photos as phones, scanners and editors save them."""

import io
import itertools
import os
import struct
import tracemalloc
import warnings
import zlib

import numpy as np
import PIL
import pytest
from PIL import Image

from omnihal import InvalidRequest
from omnihal.models.photos import OpenPhoto, reading

pytestmark = pytest.mark.filterwarnings("error")

ORIENTATION, PHOTOMETRIC = 274, 262
COLOURS = np.array([[(250, 0, 0), (0, 250, 0), (0, 0, 250)], [(0, 0, 0), (90, 90, 90), (200, 150, 30)]], "u1")
BLOCKS = COLOURS.repeat(16, 0).repeat(16, 1)
RAMP = np.arange(256, dtype="u1").reshape(16, 16)
GREYS = np.dstack([RAMP] * 3)
D50 = (0.9642, 1, 0.8249)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def read_photo(source, name):
    return OpenPhoto(source, name).read()


def shown(source):
    image = read_photo(source, "the photo")
    assert image.mode == "RGB" and image.info == {}
    return np.asarray(image)


def assert_blocks(source, colours=COLOURS):
    """At their centres, which a lossy format keeps."""
    np.testing.assert_allclose(shown(source)[8::16, 8::16].astype(int), colours, atol=4)


def png(width, height, bits, colour_type, rows, *extra):
    header = struct.pack(">2I5B", width, height, bits, colour_type, 0, 0, 0)
    chunks = (b"IHDR" + header, *extra, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def fixed(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def profile(kind, tags):
    """A version 2 ICC profile. `kind` is its class, its colour space and its connection space."""
    table, body = struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        table += struct.pack(">4s2I", name, 132 + 12 * len(tags) + len(body), len(data))
        body += data
    header = struct.pack(">I4xI12s12x4s28x", 128 + len(table + body), 2 << 24, kind, b"acsp") + fixed(*D50)
    return header.ljust(128, b"\0") + table + body


LINEAR = b"curv" + bytes(8)
LINEAR_GREY = profile(b"mntrGRAYXYZ ", {b"kTRC": LINEAR})
PRIMARIES = ((0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141))
LINEAR_BGR = profile(
    b"mntrRGB XYZ ",
    {
        name: b"XYZ " + bytes(4) + fixed(*xyz)
        for name, xyz in zip((b"bXYZ", b"gXYZ", b"rXYZ"), PRIMARIES, strict=True)
    }
    | dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), LINEAR),
)


def in_srgb(linear):
    light = linear / 255
    return 255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("JPEG", {"progressive": True, "quality": 95}),
        ("PNG", {}),
        ("BMP", {}),
        ("WEBP", {"lossless": True}),
        ("TIFF", {"compression": "tiff_lzw"}),
        *[
            (format, {"save_all": True, "append_images": [Image.fromarray(255 - BLOCKS)], "quality": 95})
            for format in ("MPO", "PNG", "WEBP", "GIF")
        ],
        ("TIFF", {"save_all": True, "append_images": [Image.fromarray(255 - BLOCKS)]}),
    ],
)
def test_each_format_gives_its_first_frame_whatever_the_file_is_called(format, options, tmp_path):
    data, path = saved(BLOCKS, format, **options), tmp_path / "photo.jpg"
    path.write_bytes(data)
    for source in (data, bytearray(data), path, str(path), Image.open(io.BytesIO(data))):
        assert_blocks(source)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_orientation_comes_upright_once(format):
    turned = BLOCKS.swapaxes(0, 1)
    stored = [BLOCKS, BLOCKS[:, ::-1], BLOCKS[::-1, ::-1], BLOCKS[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    for orientation, array in enumerate(stored, 1):
        exif = Image.Exif()
        exif[ORIENTATION] = orientation
        data = saved(array, format, exif=exif, **{} if format == "TIFF" else {"quality": 95})
        for source in (data, Image.open(io.BytesIO(data)), read_photo(data, "the photo")):
            assert_blocks(source)


def test_the_exif_of_a_jpeg_inside_a_jpeg_does_not_turn_it():
    exif = Image.Exif()
    exif[ORIENTATION] = 3
    plain, turned = saved(BLOCKS, "JPEG", quality=95), saved(BLOCKS, "JPEG", exif=exif)
    thumbnail = b"\xff\xed" + struct.pack(">H", len(turned) + 2) + turned
    for data in (plain + turned, plain[:2] + thumbnail + plain[2:]):
        assert_blocks(data)


@pytest.mark.parametrize("orientation", [1, 6])
def test_the_callers_image_is_left_as_it_was(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    image = Image.open(io.BytesIO(saved(BLOCKS, exif=exif)))
    read_photo(image, "the photo").paste("white", (0, 0, 9, 9))
    assert (
        np.array_equal(image, BLOCKS) and image.getexif()[ORIENTATION] == orientation and image.info["exif"]
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"rubbish!", b"II*\0\x08\0\0\0\x09\0\x12"], ids=["no header", "cut short"])
def test_broken_exif_is_passed_over_in_silence(format, exif):
    data = saved(BLOCKS, format, exif=b"Exif\0\0" + exif, quality=95)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        assert_blocks(data)
        assert not caught and warnings.filters == filters


def test_a_malformed_tag_does_not_keep_a_jpeg_from_turning():
    tags = [(ORIENTATION, 3, 1, 3), (282, 7, 1, 72), (296, 3, 1, 2)]  # The resolution should be a fraction.
    exif = b"Exif\0\0II*\0\x08\0\0\0\3\0" + b"".join(struct.pack("<2H2I", *tag) for tag in tags) + bytes(4)
    assert_blocks(saved(BLOCKS, "JPEG", exif=exif, quality=100), COLOURS[::-1, ::-1])


def test_greys_of_every_depth_keep_their_levels():
    deep = RAMP.astype("u2") * 257
    for source in (
        saved(RAMP),
        saved(deep),
        saved(deep, "TIFF"),
        saved(deep.astype(">u2"), "TIFF"),
        saved(~deep, "TIFF", tiffinfo={PHOTOMETRIC: 0}),
        saved(RAMP / np.float32(255), "TIFF"),
        png(16, 16, 16, 2, b"".join(b"\0" + row.repeat(6).tobytes() for row in RAMP)),
        *[Image.fromarray(levels.astype(dtype)) for levels in (RAMP, deep) for dtype in ("i4", "f4")],
    ):
        np.testing.assert_array_equal(shown(source), GREYS)
    assert shown(saved(RAMP.astype("u2"))).max() == 1
    np.testing.assert_array_equal(shown(saved(RAMP > 99, "TIFF", compression="group4")), 255 * (GREYS > 99))


def test_what_is_transparent_shows_white():
    alpha = RAMP.T[..., None]
    for colours in (GREYS[..., :1], GREYS // np.array([1, 2, 3], "u1")):
        expected = np.rint(colours * (alpha / 255) + (255 - alpha)) * np.ones(3)
        np.testing.assert_array_equal(shown(saved(np.dstack([colours, alpha]))), expected)
    palette, keyed = Image.fromarray(RAMP).convert("P"), np.where(GREYS == 7, 255, GREYS)
    for data in (
        saved(palette, transparency=7),
        saved(palette, "GIF", transparency=7),
        saved(RAMP, transparency=7),
        saved(GREYS, transparency=(7, 7, 7)),
        png(16, 16, 16, 0, b"".join(b"\0" + row.repeat(2).tobytes() for row in RAMP), b"tRNS\7\7"),
    ):
        np.testing.assert_array_equal(shown(data), keyed)
    assert shown(saved(palette, transparency=b"\x33\xff\0"))[0, :4, 0].tolist() == [204, 1, 255, 3]


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_is_not_shown_as_a_negative(format):
    data = saved(Image.fromarray(BLOCKS).convert("CMYK"), format)
    assert (b"Adobe" in data) == (format == "JPEG")
    assert_blocks(data)


def test_a_profile_is_followed_into_srgb():
    swapped = in_srgb(COLOURS[..., ::-1])
    assert_blocks(saved(BLOCKS, icc_profile=LINEAR_BGR), swapped)
    assert_blocks(saved(Image.fromarray(BLOCKS).quantize(), icc_profile=LINEAR_BGR), swapped)
    translucent = np.dstack([BLOCKS, np.full(BLOCKS.shape[:2], 51, "u1")])
    assert_blocks(saved(translucent, icc_profile=LINEAR_BGR), swapped / 5 + 204)
    for levels in (RAMP, RAMP.astype("u2") * 257):
        np.testing.assert_allclose(
            shown(saved(levels, icc_profile=LINEAR_GREY))[1:], in_srgb(GREYS)[1:], atol=2
        )


def test_a_printers_profile_decides_what_cmyk_looks_like():
    same = bytes(range(256))
    table = b"".join(
        bytes([0 if any(inks) else 255, 128, 128]) for inks in itertools.product((0, 1), repeat=4)
    )
    lookup = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + fixed(*np.eye(3).flat) + same * 4 + table + same * 3
    every_ink_is_black = profile(b"prtrCMYKLab ", {b"A2B0": lookup})
    for inks, level in (((255, 0, 0, 0), 0), ((0, 0, 0, 0), 255)):
        data = saved(Image.new("CMYK", (16, 16), inks), "JPEG", icc_profile=every_ink_is_black)
        assert_blocks(data, level)


@pytest.mark.parametrize("icc", [b"rubbish", LINEAR_BGR[:150], LINEAR_GREY], ids=["rubbish", "cut", "grey"])
def test_a_profile_that_cannot_be_used_is_ignored(icc):
    assert_blocks(saved(BLOCKS, icc_profile=icc))


def test_a_phones_200_megapixels_pass_the_header_and_more_are_refused_there():
    with pytest.raises(InvalidRequest, match="truncated or damaged"):
        shown(png(16320, 12240, 1, 0, bytes(9))[:45])
    with pytest.raises(InvalidRequest, match="is 20000x20000; give 1 to 250,000,000 pixels"):
        shown(png(20000, 20000, 8, 2, b""))


def shared_tags(count, size):
    """A TIFF directory with orientation 3, and then tags that all have the same `size` bytes."""
    tags = [struct.pack("<2H2I", ORIENTATION, 3, 1, 3)]
    tags += [struct.pack("<2H2I", 1000 + tag, 7, size, 8) for tag in range(count)]
    return (b"II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags)).ljust(size + 8, b"\0")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_whose_tags_share_their_bytes_costs_no_memory_and_still_turns_the_photo(format):
    data = saved(BLOCKS, format, exif=b"Exif\0\0" + shared_tags(2000, 60_000), quality=100, lossless=True)
    shown(saved(BLOCKS, format))
    tracemalloc.start()
    assert_blocks(data, COLOURS[::-1, ::-1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (2**23 if int(PIL.__version__.split(".")[0]) >= 13 else 2**28)  # An older one copies each.


def test_exif_of_many_segments_turns_the_photo_and_only_the_first_is_parsed():
    exif, jpeg = shared_tags(100, 600_000), saved(BLOCKS, "JPEG", quality=100)
    parts = [b"Exif\0\0" + exif[at : at + 60_000] for at in range(0, len(exif), 60_000)]
    segments = b"".join(b"\xff\xe1" + struct.pack(">H", len(part) + 2) + part for part in parts)
    shown(jpeg)
    tracemalloc.start()
    assert_blocks(jpeg[:2] + segments + jpeg[2:], COLOURS[::-1, ::-1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_a_png_with_megabytes_of_an_editors_history_is_read():
    history = b"zTXtXML:com.adobe.xmp\0\0" + zlib.compress(bytes(2**22))
    assert shown(png(1, 1, 8, 0, b"\0\x07", history)).tolist() == [[[7, 7, 7]]]


def test_a_large_photo_is_converted_as_its_parts_are():
    tile = np.dstack([GREYS, RAMP.T])
    small, large = (shown(saved(np.tile(tile, (n, n, 1)), icc_profile=LINEAR_BGR)) for n in (1, 130))
    assert large.size > 3 * 2**22  # More than is converted at once.
    assert np.array_equal(large, np.tile(small, (130, 130, 1)))


def test_a_file_of_countless_parts_is_refused():
    jpeg = saved(BLOCKS, "JPEG", progressive=True)
    for data, cause in [
        (jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * 100 + jpeg[-2:], "over 100 progressive scans"),
        (jpeg[:2] + b"\xff\xe5\0\2" * 10_000 + jpeg[2:], "too much metadata"),
        (png(1, 1, 8, 0, b"\0\0", *[b"prVt"] * 200_000), "over 200,000 chunks"),
        (shared_tags(2000, 60_000), "too much metadata|Missing dimensions"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            shown(data)


def test_pillows_own_limit_is_neither_changed_nor_heard_from(monkeypatch):
    jpeg, tiff = saved(BLOCKS, "JPEG", quality=95), saved(BLOCKS, "TIFF")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert_blocks(tiff)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert_blocks(jpeg)
    assert Image.MAX_IMAGE_PIXELS == 10
    with pytest.raises(InvalidRequest, match="more pixels than Pillow reads in its format"):
        shown(b"GIF89a" + struct.pack("<2H3xc4Hx", 1, 1, b",", 0, 0, 99, 99) + b"\x02\0;")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_a_truncated_file_is_refused(format):
    data = saved(np.random.default_rng(0).integers(0, 256, (32, 32, 3), "u1"), format)
    for length in (20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(InvalidRequest, match="the photo is truncated or damaged"):
            shown(data[:length])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "the photo is empty"),
        ("empty.png", "the photo 'empty.png' is empty"),
        ("large.png", "is over 1 MiB"),
        ("missing.png", "cannot read the photo 'missing.png': there is no such file"),
        (".", "it is a folder"),
        ("pipe", "a pipe or a device"),
        (os.devnull, "a pipe or a device"),
        ("https://example.invalid/cat.png", "is a URL; pass a path"),
        ("a\0b", "not a valid path"),
        (b"<svg/>", "not an image in a known format"),
        (saved(BLOCKS, "EPS"), "not an image in a known format"),
        (saved(BLOCKS, "PPM"), "not an image in a known format"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is HEIC or AVIF.*export it as a JPEG"),
        (Image.new("RGB", (0, 4)), "is 0x4"),
        (BLOCKS, "must be a path, the bytes of a file, or a Pillow image, not ndarray"),
        (None, "not NoneType"),
    ],
    ids=lambda value: value.replace("\0", "") if isinstance(value, str) else "",
)
def test_what_is_no_photo_is_refused_with_the_cause(source, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reading, "MOST_BYTES", 2**20)
    os.mkfifo("pipe")
    (tmp_path / "empty.png").touch()
    (tmp_path / "large.png").write_bytes(bytes(2**20 + 1))
    with pytest.raises(InvalidRequest, match=cause):
        shown(source)


def test_an_image_whose_file_was_closed_says_so(tmp_path):
    (tmp_path / "a.png").write_bytes(saved(BLOCKS))
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(InvalidRequest, match="its file is closed or damaged"):
        shown(image)


def test_avif_is_read_where_pillow_has_its_plugin(monkeypatch):
    if "AVIF" not in Image.registered_extensions().values():
        pytest.skip("this Pillow has no AVIF")
    data = saved(BLOCKS, "AVIF", quality=100)
    assert_blocks(data)
    monkeypatch.setattr("PIL.AvifImagePlugin.SUPPORTED", False)
    with pytest.raises(InvalidRequest, match="is HEIC or AVIF"):
        shown(data)
