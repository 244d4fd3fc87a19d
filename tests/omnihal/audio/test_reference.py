import io
import os
import struct
from types import SimpleNamespace

import av
import numpy as np
import psutil
import pytest
import soxr
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omnihal import InvalidRequest
from omnihal.audio import clip, reference
from omnihal.audio.encoding import StreamEncoder
from omnihal.audio.reference import Reference
from omnihal.runtime import confined
from tests.clips import encode, pitch, recording, tone, wav_file

KINDS = {
    "wav": (44_100, "wav", "pcm_s24le", "5.1"),
    "float wav": (96_000, "wav", "pcm_f32le", "stereo"),
    "telephone wav": (8000, "wav", "pcm_mulaw", "mono"),
    "mp3": (44_100, "mp3", "libmp3lame", "stereo"),
    "narrow mp3": (8000, "mp3", "libmp3lame", "mono"),
    "flac": (11_025, "flac", "flac", "stereo"),
    "vorbis": (44_100, "ogg", "vorbis", "stereo"),
    "opus": (48_000, "ogg", "libopus", "mono"),
    "m4a": (44_100, "ipod", "aac", "stereo"),
    "surround m4a": (16_000, "mp4", "aac", "7.1"),
    "alac": (16_000, "ipod", "alac", "mono"),
    "aac": (16_000, "adts", "aac", "mono"),
    "webm": (48_000, "webm", "libopus", "mono"),
    "aiff": (22_050, "aiff", "pcm_s16be", "stereo"),
}
PCM = np.rint(tone(0.5) * 128).astype(np.int16) * 256
"""Exact in every sample type."""
FLOATS = (PCM / 32768).astype(np.float32)
COVER = np.random.default_rng(0).bytes(200_000)


def made(kind, seconds, **options):
    return recording(tone(seconds, KINDS[kind][0]), *KINDS[kind], **options)


def id3(picture):
    frame = b"\0image/jpeg\0\3\0" + picture
    frame = b"APIC" + struct.pack(">IH", len(frame), 0) + frame
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame


def ape(picture):
    item = struct.pack("<II", len(picture), 2) + b"Cover Art (Front)\0" + picture
    header, footer = (
        struct.pack("<8sIIII8x", b"APETAGEX", 2000, len(item) + 32, 1, flags) for flags in (5 << 29, 1 << 31)
    )
    return header + item + footer


def patched(data, at, number):
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


def extensible_wav(valid_bits):
    """`PCM` in 32 bits a sample, as sound cards' drivers give it."""
    plain = wav_file((PCM.astype("<i4") << 16).tobytes(), width=4)
    more = struct.pack("<HHI", 22, valid_bits, 4) + bytes.fromhex("0100000000001000800000aa00389b71")
    whole = plain[:16] + struct.pack("<IH", 40, 0xFFFE) + plain[22:36] + more + plain[36:]
    return patched(whole, 4, len(whole) - 8)


def film(sound):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        video = container.add_stream("mpeg4", 10, width=16, height=16)
        if sound:
            audio = container.add_stream("aac", 24_000, layout="mono")
            frame = av.AudioFrame.from_ndarray(tone(1)[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = 24_000, 0
            container.mux(audio.encode(frame) + audio.encode(None))
        for _ in range(20):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")))
        container.mux(video.encode(None))
    return file.getvalue()


def samples(source):
    return Reference.of(source).samples(24_000)


@pytest.mark.parametrize("kind", KINDS)
def test_the_shortest_clip_is_read_in_every_format(kind):
    audio = samples(made(kind, 0.3))
    assert audio.dtype == np.float32 and 7200 <= len(audio) <= 11_000
    assert pitch(audio) == pytest.approx(440, abs=2)
    assert np.sqrt(np.square(audio).sum() / 7200) == pytest.approx(0.354, rel=0.15)


@pytest.mark.parametrize(
    "data",
    [
        made("webm", 1, live="1"),
        made("m4a", 1, movflags="frag_keyframe+empty_moov"),
        made("mp3", 1, write_xing="0"),
        made("mp3", 1) + b"APETAGEX" + bytes(400),
        made("mp3", 0.5) * 2,
        (id3(bytes(20_000)) + made("mp3", 0.5)) * 2,
        made("mp3", 1) + bytes(8192),
        made("flac", 1) + b"TAG" + bytes(125),
        id3(COVER) + made("mp3", 1),
        id3(COVER) + made("wav", 1),
        id3(COVER * 6) + made("flac", 1),
        made("mp3", 1) + ape(COVER) + b"TAG" + bytes(125),
        film(sound=True),
        *[
            (encoder := StreamEncoder(format, 24_000)).add(tone(1)) + encoder.finish()
            for format in ("wav", "flac", "mp3", "opus")
        ],
    ],
    ids=lambda data: str(len(data)),
)
def test_recorded_tagged_and_streamed_files_are_not_taken_for_damaged(data):
    assert len(samples(data)) == pytest.approx(24_000, rel=0.15)


@pytest.mark.parametrize(
    "source",
    [
        wav_file(PCM.tobytes()),
        wav_file(PCM.tobytes()) + b"LIST\4\0\0\0INFO",
        wav_file((PCM // 256 + 128).astype(np.uint8).tobytes(), width=1),
        wav_file(b"".join(b"\0" + sample.tobytes() for sample in PCM), width=3),
        bytearray(wav_file(np.repeat(PCM, 2).tobytes(), channels=2)),
        wav_file(np.repeat(PCM, 16).tobytes(), channels=16),
        extensible_wav(24),
        extensible_wav(16),
        *[patched(wav_file(PCM.tobytes()), 40, size) for size in (0, 0x7FFFF000, 0xFFFFFFFF)],
        patched(wav_file(PCM.tobytes()), 4, 10**6),
        FLOATS,
        (FLOATS.astype(">f8"), 24_000.0),
        (FLOATS.astype(np.float16), np.int64(24_000)),
        (FLOATS.tolist(), 24_000),
        (PCM.tolist(), 24_000),
        (PCM, 24_000),
        (PCM.astype(np.int32) << 16, 24_000),
        ((PCM // 256).astype(np.int8), 24_000),
        ((PCM.astype(np.int32) + 32768).astype(np.uint16), 24_000),
        (np.stack([2 * FLOATS, 0 * FLOATS]), 24_000),
        (np.stack([2 * FLOATS, 0 * FLOATS], axis=1), 24_000),
        np.stack([FLOATS, FLOATS]),
        (torch.tensor(FLOATS, requires_grad=True)[None], 24_000),
        torch.tensor(FLOATS).bfloat16(),
        SimpleNamespace(audio=FLOATS, sample_rate=24_000),
    ],
    ids=lambda source: type(source).__name__,
)
def test_plain_audio_is_exact(source):
    np.testing.assert_array_equal(samples(source), FLOATS)


def test_other_rates_go_through_soxr_at_high_quality():
    expected = soxr.resample(tone(0.5, 44_100), 44_100, 24_000, "HQ")
    np.testing.assert_allclose(samples((tone(0.5, 44_100), 44_100)), expected, rtol=0, atol=1e-6)


def test_the_digest_follows_the_content(tmp_path):
    path, audio = tmp_path / "clip.mp3", tone(0.5)
    path.write_bytes(wav_file(PCM.tobytes()))
    first, of_array = Reference.of(str(path)), Reference.of(audio)
    assert first.digest == Reference.of(path.read_bytes()).digest
    path.write_bytes(wav_file(PCM[::-1].tobytes()))
    assert first.digest != Reference.of(path).digest
    assert of_array.digest != Reference.of((audio, 16_000)).digest
    audio[:] = 0
    np.testing.assert_array_equal(first.samples(24_000), FLOATS)
    np.testing.assert_array_equal(of_array.samples(24_000), tone(0.5))


def test_the_longest_clip_is_read_despite_its_codec_padding(monkeypatch):
    monkeypatch.setattr(clip, "MAX_SECONDS", 1)
    monkeypatch.setattr(reference, "MAX_SECONDS", 1)
    assert len(samples(encode(tone(1, 8000), 8000, "aac"))) == 24_000


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.zeros(24_000), "silent"),
        (np.full(24_000, 0.3), "silent"),
        (np.resize(np.array([1, -1, 0], np.int16), 24_000), "silent"),
        (np.stack([FLOATS, -FLOATS]), "channels cancel"),
        (encode(np.zeros(24_000, np.float32), 24_000, "mp3"), "silent"),
        (tone(0.29), "too short: 0.29 s"),
        (made("mp3", 0.2), "too short"),
        (wav_file(b""), "too short"),
        ((tone(60.01, 4000), 4000), "too long"),
        (wav_file(bytes(61 * 8000), 8000, width=1), "too long"),
        (np.append(FLOATS, np.nan), "NaN"),
        (np.append(FLOATS, 1e300), "infinite"),
        (PCM.astype(np.float32), "scale"),
        (b"", "empty"),
        (np.zeros(0), "empty"),
        (b"Just some words.\n" * 100, "not audio"),
        (id3(COVER)[:1000], "truncated"),
        (wav_file(PCM.tobytes())[:-2], "truncated"),
        (id3(COVER) + wav_file(PCM.tobytes())[:-2], "truncated"),
        (wav_file(bytes(48_000), channels=100), "100 channels"),
        (id3(COVER) + made("mp3", 2)[:8000], "truncated"),
        (film(sound=False), "no audio stream"),
        (wav_file(PCM.tobytes(), rate=1), "sample rate is 1 Hz"),
        ((FLOATS, 10**12), "sample rate"),
        (np.ones((100, 24_000), np.int8), "100 channels"),
        (made("aac", 0.5) + encode(tone(0.5), 24_000, "aac"), "changes its sample rate"),
        ((24_000, FLOATS), r"\(array, sample_rate\)"),
        ((FLOATS, float("nan")), "whole number"),
        (FLOATS[None, None], r"shape \[1, 1, 12000\]"),
        (FLOATS.astype(complex), "complex"),
        (([[0.0], [0.0, 1.0]], 24_000), "must be a path"),
        (None, "must be a path"),
        ("missing.wav", "no such file"),
        ("folder", "it is a folder"),
        ("pipe", "a pipe"),
        ("a\0b", "not a valid path"),
        ("data:audio/wav;base64,AAAA", "is a URL"),
        ("huge.wav", "over 1 MiB"),
    ],
    ids=lambda value: repr(value) if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("error")
def test_an_unusable_clip_names_its_cause(source, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("folder")
    os.mkfifo("pipe")
    if "MiB" in cause:
        monkeypatch.setattr(clip, "MAX_BYTES", 2**20)
        (tmp_path / "huge.wav").write_bytes(bytes(2**20 + 1))
    with pytest.raises(InvalidRequest, match=cause):
        samples(source)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("aac", "surround m4a")])
def test_a_truncated_file_is_refused(kind):
    data = made(kind, 1.5)
    for size in (30, len(data) * 3 // 4):
        with pytest.raises(InvalidRequest, match="truncated"):
            samples(data[:size])


def test_an_hour_in_a_small_file_is_refused_as_too_long():
    hour = StreamEncoder("aac", 8000)
    hour = (hour.add(np.zeros(8000, np.float32)) + hour.finish()) * 3600
    with pytest.raises(InvalidRequest, match="too long"):
        samples(hour)


def readers():
    """The confined processes that decode audio."""
    running = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in running if any("/audio/" in part for part in child.cmdline())]


@pytest.fixture
def new_reader():
    """The test's first clip starts a reader, which no other test shares."""

    def end():
        for reader in readers():
            reader.kill()
            reader.wait()

    end()
    yield
    end()


def test_a_clip_leaves_no_threads_to_take_the_next_ones_memory(new_reader):
    def threads_after(clips):
        for _ in range(clips):
            samples(made("mp3", 0.3))
        (reader,) = readers()
        return reader.num_threads()

    assert threads_after(1) >= threads_after(4)


def with_endless_tags(flac):
    tags = [b"tag%d=x" % number for number in range(400_000)]
    block = struct.pack("<II", 0, len(tags)) + b"".join(struct.pack("<I", len(tag)) + tag for tag in tags)
    return flac[:42] + b"\4" + len(block).to_bytes(3, "big") + block + flac[42:]


def test_a_small_file_that_is_costly_to_open_is_refused(new_reader, monkeypatch):
    monkeypatch.setattr(confined, "MOST_SECONDS", 1)
    with pytest.raises(InvalidRequest, match="over 1 s or"):
        samples(with_endless_tags(made("flac", 1)))
    assert len(samples(made("flac", 1))) == 24_000


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile clip.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nclip.mp3\n#EXT-X-ENDLIST\n",
    ],
    ids=["concat", "hls"],
)
def test_a_playlist_is_not_followed(playlist, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clip.mp3").write_bytes(made("mp3", 1))
    with pytest.raises(InvalidRequest, match="not audio"):
        samples(playlist.encode())


ORIGINALS = [made(kind, 0.35) for kind in KINDS]


@settings(max_examples=150)
@given(st.sampled_from(range(len(KINDS))), st.dictionaries(st.integers(-700, 700), st.integers(0, 255)))
def test_a_damaged_file_is_read_or_refused(kind, changes):
    data = bytearray(ORIGINALS[kind])
    for place, byte in changes.items():
        data[place % len(data)] = byte
    try:
        audio = samples(data)
    except InvalidRequest as error:
        assert "reference" in str(error)
    else:
        assert np.isfinite(audio).all() and len(audio) >= 7200
