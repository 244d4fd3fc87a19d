import os
import struct
import sys
import tracemalloc

import numpy as np
import pytest

from omnihal import InvalidRequest
from omnihal.audio import wav
from omnihal.audio.file import SUFFIXES, audio_writer, check_audio_path
from tests.clips import encode, pitch, played, tone


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_is_written_as_it_goes_and_appears_only_when_complete(suffix, tmp_path):
    path, audio = tmp_path / f"{'é' * 120}{suffix.upper()}", tone(1)
    path.write_bytes(b"old")
    with audio_writer(path, 24_000) as write:
        for piece in np.array_split(audio, 7):
            write(piece)
        assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]
    if suffix == ".m4a":
        heard, rate = played(path.read_bytes())
        assert 0 <= len(heard) - rate < 1024 and pitch(heard) == 440
    else:
        assert path.read_bytes() == encode(audio, 24_000, SUFFIXES[suffix].name)


@pytest.mark.parametrize("suffix", [".wav", ".flac"])
def test_memory_stays_flat(suffix, tmp_path):
    second = tone(1)
    with audio_writer(tmp_path / f"book{suffix}", 24_000) as write:
        tracemalloc.start()
        for _ in range(100):
            write(second)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        (partial,) = tmp_path.iterdir()
        assert partial.stat().st_size > 500_000
    assert peak < 10 * second.nbytes


@pytest.mark.parametrize("error", [KeyboardInterrupt, ConnectionResetError])
@pytest.mark.parametrize(("suffix", "seconds"), [(".wav", 61), (".flac", 61), (".wav", 60), (".m4a", 1)])
def test_a_failure_keeps_the_old_file_and_any_long_audio(suffix, seconds, error, tmp_path, caplog):
    path, audio = tmp_path / f"book{suffix}", tone(seconds, 8000)
    path.write_bytes(b"old")
    with pytest.raises(error), audio_writer(path, 8000) as write:
        write(audio)
        raise error
    assert path.read_bytes() == b"old"
    kept = [other for other in tmp_path.iterdir() if other != path]
    assert [other.suffix for other in kept] == [suffix] * (seconds > 60)
    for other in kept:
        assert str(other) in caplog.text
        assert other.read_bytes() == encode(audio, 8000, suffix[1:])


@pytest.mark.parametrize("suffix", [".wav", ".flac"])
def test_a_full_disk_is_named_and_the_audio_so_far_plays(suffix, tmp_path):
    resource = pytest.importorskip("resource")
    noise = np.random.default_rng(0).uniform(-1, 1, 8000).astype(np.float32)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InvalidRequest, match=r"cannot write .*book.*too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_100_000, limits[1]))
        try:
            with audio_writer(tmp_path / f"book{suffix}", 8000) as write:
                for _ in range(100):
                    write(noise)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (kept,) = tmp_path.iterdir()
    assert kept.name.startswith("book.unfinished") and kept.stat().st_size == 1_100_000
    if suffix == ".wav":
        assert len(played(kept.read_bytes())[0]) > 60 * 8000


def test_a_wav_too_big_for_its_header_becomes_rf64(tmp_path, monkeypatch):
    monkeypatch.setattr(wav, "MAX_DATA_BYTES", 10_000)
    monkeypatch.setattr(wav, "_BLOCK_BYTES", 7000)
    with audio_writer(tmp_path / "book.wav", 24_000) as write:
        write(tone(1))
    data = (tmp_path / "book.wav").read_bytes()
    assert data[:4] == b"RF64" and struct.unpack_from("<QQQ", data, 20) == (len(data) - 8, 48_000, 24_000)
    np.testing.assert_allclose(played(data)[0], tone(1), rtol=0, atol=1 / 65536)


def test_a_private_file_is_replaced_by_a_private_one(tmp_path):
    (path := tmp_path / "diary.wav").touch(0o600)
    with audio_writer(path, 24_000) as write:
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
        write(tone(0.1))
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_link_to_the_target_stays_a_link(tmp_path):
    (tmp_path / "link.pcm").symlink_to("real")
    with audio_writer(tmp_path / "link.pcm", 24_000) as write:
        write(tone(1))
    assert (tmp_path / "link.pcm").is_symlink() and (tmp_path / "real").stat().st_size == 48_000


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.wma", r"\.wav, \.pcm, \.flac"),
        ("folder.wav", "it is a folder"),
        ("pipe.wav", "not a regular file"),
        ("a\0.wav", "NUL"),
        ("a" * 300 + ".wav", "too long"),
        ("a.mp3", "pip install av"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_a_bad_path_is_refused_before_any_work(name, cause, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    (tmp_path / "folder.wav").mkdir()
    os.mkfifo(tmp_path / "pipe.wav")
    with pytest.raises(InvalidRequest, match=cause):
        check_audio_path(tmp_path / name)
