import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from omnihal import InvalidRequest, Voices
from omnihal.audio.reference import Reference
from omnihal.cli import run
from omnihal.speech.voices import UnknownVoice, VoiceExists
from tests.clips import encode, pitch, tone

FORMAT_1 = Path(__file__).parents[2] / "data" / "voices-1"
CLIPS = {str(hertz): encode(tone(0.3, hertz=hertz), 24_000, "wav") for hertz in range(200, 1000, 100)}
CLIP = CLIPS["200"]


@pytest.fixture
def voices(tmp_path):
    return Voices(tmp_path / "data" / "voices")


def names(voices):
    return [voice.name for voice in voices.list()]


def only_file(voices):
    (path,) = voices.folder.iterdir()
    return path


def test_a_store_of_format_1_opens_whole():
    voices = Voices(FORMAT_1)
    assert [
        (v.name, v.ref_text, v.description, v.consent, v.created_at, v.seconds, v.media_type, v.size)
        for v in voices.list()
    ] == [
        ("Straße ../É", "Déjà vu.\n你好", "A tone", "consent-1", 1_798_000_000, 0.3, "audio/wav", 2444),
        ("旁白", None, None, None, 1_798_000_000, 0.5, "audio/flac", 2265),
    ]
    for name, hertz in (("STRASSE ../e\u0301", 440), ("旁白", 220)):
        assert pitch(Reference.of(voices.get(name).clip()).samples(24_000)) == hertz


def test_another_store_on_the_folder_sees_each_change_at_once(voices):
    other, mp3 = Voices(voices.folder), encode(tone(1), 24_000, "mp3")
    assert (other.list(), "Ann" in other, voices.folder.exists()) == ([], False, False)
    added = voices.add("Ann", mp3, "Hello.", description="Warm", consent="c1")
    assert other.list() == [added] == [other.get("ann")] and "ANN" in other
    assert (other.list()[0].clip(), added.seconds, added.media_type) == (mp3, 1, "audio/mpeg")
    with pytest.raises(VoiceExists, match="replace"):
        voices.add("aNN", CLIP)
    voices.add("ann", CLIP, " ", replace=True)
    assert (other.get("Ann").clip(), other.get("Ann").ref_text, names(other)) == (CLIP, None, ["ann"])
    voices.remove("Ann")
    for call in (other.get, other.remove):
        with pytest.raises(UnknownVoice, match="unknown voice 'Ann'"):
            call("Ann")
    assert list(voices.folder.iterdir()) == []


def test_the_default_folder_is_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", "")
    assert Voices().folder == tmp_path / ".local/share/omnihal/voices"
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    assert Voices().folder == tmp_path / "data/omnihal/voices"


def test_an_array_is_stored_without_loss(voices):
    audio = np.random.default_rng(0).uniform(-1, 1, (2, 9000))
    voices.add("a", (audio, 16_000))
    assert voices.get("a").clip().endswith(audio.T.tobytes())
    assert Reference.of(voices.get("a").clip()).digest == Reference.of((audio, 16_000)).digest


def test_a_name_that_climbs_stays_in_the_folder(voices, tmp_path):
    voices.add("../x", CLIP)
    assert [path.parent for path in tmp_path.rglob("*") if path.is_file()] == [voices.folder]


def test_no_name_chooses_a_path(voices, tmp_path):
    odd = [
        f"{tmp_path.name}/../../y",
        "..",
        "NUL",
        "a\\b",
        "*",
        "👩\u200d🚀",
        "می\u200cرود",
        "𠮷" * 100,
    ]
    for name in odd:
        voices.add(name, CLIP, name)
    assert [voices.get(name).ref_text for name in odd] == odd and sorted(names(voices)) == sorted(odd)
    assert [path.parent for path in tmp_path.rglob("*") if path.is_file()] == [voices.folder] * len(odd)


@pytest.mark.parametrize(
    "name", ["", " \u3000", "a" * 101, "a\0", "a\n", "\x1b[2J", "a\u202eb", "\ud800", None, 7], ids=ascii
)
def test_a_bad_name_is_refused(voices, name):
    with pytest.raises(InvalidRequest, match="a voice's name"):
        voices.add(name, CLIP)
    with pytest.raises(UnknownVoice):
        voices.get(name)
    assert name not in voices


def test_a_refused_or_failed_replacement_keeps_the_old_voice(voices, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    voices.add("a", CLIP)
    with pytest.raises(InvalidRequest, match="silent"):
        voices.add("a", np.zeros(24_000), replace=True)
    with pytest.raises(InvalidRequest, match="ref_text has 10001"):
        voices.add("a", CLIPS["300"], "a" * 10_001, replace=True)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InvalidRequest, match="No space"):
        voices.add("a", CLIPS["300"], replace=True)
    assert voices.get("a").clip() == CLIP and only_file(voices)


def test_only_the_owner_may_read_a_voice(voices):
    mask = os.umask(0)
    try:
        voices.add("a", CLIP)
    finally:
        os.umask(mask)
    assert (voices.folder.stat().st_mode & 0o777, only_file(voices).stat().st_mode & 0o777) == (0o700, 0o600)


def test_remove_deletes_what_killed_saves_of_that_name_left(voices):
    voices.add("kept", CLIP)
    kept = only_file(voices)
    voices.add("a", CLIP)
    (saved,) = set(voices.folder.iterdir()) - {kept}
    shutil.copy(saved, voices.folder / f".{'0' * 32}.part")  # As omnihal 0.1 names a draft.
    killed = (
        "import os, sys; from omnihal import Voices; os.fsync = lambda _: os._exit(9); "
        "Voices(sys.argv[1]).add(sys.argv[2], sys.stdin.buffer.read(), replace=True)"
    )
    for name in ("a", "never saved"):
        assert subprocess.run([sys.executable, "-c", killed, voices.folder, name], input=CLIP).returncode == 9
    assert len(list(voices.folder.iterdir())) == 5
    voices.remove("A")
    voices.remove("never saved")
    assert only_file(voices) == kept


def test_a_save_outlives_a_removal_that_comes_while_it_writes(voices, monkeypatch):
    def remove_once(descriptor):
        monkeypatch.undo()
        voices.remove("a")

    monkeypatch.setattr(os, "fsync", remove_once)
    voices.add("a", CLIP)
    assert voices.get("a").clip() == CLIP and only_file(voices)


def test_a_full_folder_takes_only_replacements(voices, monkeypatch):
    monkeypatch.setattr("omnihal.speech.voices.MAX_VOICES", 1)
    voices.add("a", CLIP)
    with pytest.raises(InvalidRequest, match="1 saved voices, which is the most"):
        voices.add("b", CLIP)
    assert voices.list() != [voices.add("a", CLIP, "New.", replace=True)] == voices.list()


def test_the_longest_texts_are_read_back(voices):
    text = "𠮷" * 10_000
    assert voices.add("a", CLIP, text, description=text, consent=text) == voices.get("a")


@pytest.mark.parametrize("hard_links", [True, False])
def test_exactly_one_of_many_adds_of_a_name_wins(voices, hard_links, monkeypatch):
    together, link = threading.Barrier(len(CLIPS)), os.link

    def link_together(source, target):
        together.wait(timeout=60)
        if not hard_links:
            raise OSError(errno.EPERM, "Operation not permitted")
        link(source, target)

    monkeypatch.setattr(os, "link", link_together)
    with ThreadPoolExecutor(len(CLIPS)) as pool:
        adds = [pool.submit(Voices(voices.folder).add, "a", clip, text) for text, clip in CLIPS.items()]
    (winner,) = [add.result() for add in adds if not isinstance(add.exception(), VoiceExists)]
    assert (voices.get("a"), voices.get("a").clip()) == (winner, CLIPS[winner.ref_text])
    assert only_file(voices)


def test_a_clip_always_belongs_with_its_text(voices):
    voices.add("a", CLIP, "200")
    got, (listed,) = voices.get("a"), voices.list()
    with ThreadPoolExecutor(2) as pool:
        adds = [pool.submit(voices.add, "a", CLIPS[text], text, replace=True) for text in list(CLIPS)[1:] * 3]
        while not all(add.done() for add in adds):
            voice = voices.get("a")
            assert voice.clip() == CLIPS[voice.ref_text]
    assert all(add.result() for add in adds) and got.clip() == CLIP
    with pytest.raises(UnknownVoice, match="replaced or removed"):
        listed.clip()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:40],
        lambda data: data[:-1],
        lambda data: data.replace(b'"ref_text": null', b'"ref_text": 1234'),
        lambda data: data.replace(b'"name": "a"', b'"name": "b"'),
        lambda data: b"omnihal voice 1\n[]\n",
        lambda data: data.replace(b'"seconds": 0.3', b'"seconds": NaN'),
        lambda data: data.replace(b'"ref_text": null', rb'"ref_text": "\ud800"'),
    ],
)
def test_a_damaged_voice_hides_no_other_and_can_be_removed_or_replaced(voices, damage, caplog):
    voices.add("a", CLIP)
    path = only_file(voices)
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    voices.add("b", CLIP)
    (voices.folder / ".DS_Store").write_bytes(b"other")
    assert names(voices) == ["b"] and [path.name in message for message in caplog.messages] == [True]
    with pytest.raises(InvalidRequest, match="damaged"):
        voices.get("a")
    voices.remove("a")
    assert not path.exists()
    path.write_bytes(damaged)
    voices.add("a", CLIP, replace=True)
    assert names(voices) == ["a", "b"]


def test_a_changed_byte_of_the_clip_is_noticed(voices):
    voices.add("a", CLIP)
    only_file(voices).write_bytes(only_file(voices).read_bytes()[:-1] + bytes([CLIP[-1] ^ 1]))
    with pytest.raises(InvalidRequest, match="damaged"):
        voices.get("a")


def test_a_newer_format_is_refused_and_left_alone(voices, caplog):
    voices.add("a", CLIP)
    only_file(voices).write_bytes(b"omnihal voice 2\nanything")
    for call in (voices.get, voices.remove, lambda name: voices.add(name, CLIP, replace=True)):
        with pytest.raises(InvalidRequest, match="format 2, from a newer omnihal"):
            call("a")
    assert voices.list() == [] and "newer omnihal" in caplog.text
    assert only_file(voices).read_bytes() == b"omnihal voice 2\nanything"


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    for call in (Voices.list, lambda voices: voices.get("a"), lambda voices: voices.add("a", CLIP)):
        with pytest.raises(InvalidRequest, match="Not a directory"):
            call(Voices(tmp_path / "file"))


def test_the_list_needs_no_torch_and_no_unicode_terminal():
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "omnihal",
        "voices",
        "list",
        "--voices-dir",
        FORMAT_1,
    ]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert done.returncode == 0 and "Stra?e" in done.stdout
    assert "torch" not in {line.rsplit("|", 1)[-1].strip() for line in done.stderr.splitlines()}


def test_the_command_adds_lists_and_removes(voices, tmp_path, capsys):
    def command(*arguments):
        status = run(["voices", *arguments, "--voices-dir", str(voices.folder)])
        return status, "".join(capsys.readouterr())

    shutil.copytree(FORMAT_1, voices.folder)
    (clip := tmp_path / "clip.wav").write_bytes(CLIP)
    add = ["add", "[red]:cat:", str(clip), "--ref-text", "Hi\x1b[2J", "--description", "Low"]
    assert [command(*add)[0], command(*add)[0], command(*add, "--replace")[0]] == [0, 2, 0]
    table = command("list")[1]
    assert "[red]:cat:" in table and "旁白" in table and "\x1b" not in table
    first = json.loads(command("list", "--json")[1])[0]
    assert first | {"created_at": 0} == {
        "name": "[red]:cat:",
        "ref_text": "Hi\x1b[2J",
        "description": "Low",
        "consent": None,
        "created_at": 0,
        "seconds": 0.3,
        "media_type": "audio/wav",
        "size": len(CLIP),
    }
    assert command("remove", "[RED]:cat:")[0] == 0
    assert command("remove", "x") == (
        2,
        "omnihal: unknown voice 'x'; the saved voices are: Straße ../É, 旁白\n",
    )
