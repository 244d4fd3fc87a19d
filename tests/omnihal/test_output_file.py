"""No command writes over one of its inputs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from omnihal import Voices
from omnihal.cli import run
from tests.image_cases import DATA, TINY
from tests.speech_cases import BASE, SHORT_CLIP

SPEAK = ["speak", "model", "--device", "cpu", "--voices-dir", "voices", "--max-frames", "1"]
CLONE = [*SPEAK, "--x-vector-only-mode", "--ref-audio", "me.wav"]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(BASE, "model")
    shutil.copy(SHORT_CLIP, "me.wav")
    shutil.copy(DATA / "inputs" / "a.png", "me.png")
    Path("words.txt").write_text("Hello.")


def assert_refused(arguments, source, capsys):
    before = Path(source).read_bytes()
    assert run(arguments) == 2
    assert "would replace the input" in capsys.readouterr().err and Path(source).read_bytes() == before


@pytest.mark.parametrize("output", ["me.wav", "model/../me.wav", "~/me.wav"])
def test_speak_keeps_its_recording_however_the_path_is_spelled(output, capsys):
    assert_refused([*CLONE, "Hi.", "-o", output], "me.wav", capsys)


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("arguments", "source"),
    [
        ([*CLONE, "Hi.", "-o", "out.wav"], "me.wav"),
        ([*CLONE, "--file", "words.txt", "-o", "out.wav"], "words.txt"),
        ([*CLONE, "Hi.", "-o", "out.wav"], "model/speech_tokenizer/model.safetensors"),
        (["image", str(TINY), "Autumn.", "--image", "me.png", "-o", "out.png"], "me.png"),
        (["check", "--expected-failures", "words.txt", "--junit", "out.xml"], "words.txt"),
    ],
    ids=["clip", "text", "checkpoint", "photo", "expected failures"],
)
def test_a_link_to_an_input_is_no_output(arguments, source, link, capsys):
    link(source, arguments[-1])
    assert_refused(arguments, source, capsys)


def test_a_saved_voice_is_an_input_too(capsys):
    Voices("voices").add("ada", "me.wav")
    (saved,) = Path("voices").iterdir()
    os.symlink(saved, "out.wav")
    assert_refused([*SPEAK, "Hi.", "--voice", "ada", "-o", "out.wav"], saved, capsys)
    assert_refused(["voices", "add", "ada", str(saved), "--replace", "--voices-dir", "voices"], saved, capsys)


@pytest.mark.slow
def test_redirected_standard_input_is_an_input_too():
    os.symlink("words.txt", "out.wav")
    with open("words.txt") as words:
        command = [sys.executable, "-m", "omnihal", *CLONE, "-o", "out.wav"]
        done = subprocess.run(command, stdin=words, capture_output=True, text=True)
    assert done.returncode == 2 and "would replace standard input" in done.stderr


def test_an_earlier_result_beside_the_checkpoint_is_replaced():
    shutil.copy("me.wav", "model/sample.wav")
    assert run([*CLONE, "Hi.", "-o", "model/sample.wav"]) == 0
    assert Path("model/sample.wav").stat().st_size == 44 + 2 * 1920
