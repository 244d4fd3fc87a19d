"""`omnihal speak --resume` gives what an unbroken run gives."""

import errno
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import omnihal
from omnihal.audio.samples import to_pcm16
from omnihal.cli import run
from omnihal.output_file import locked
from tests.servers import wait_until
from tests.speech_cases import BASE, CUSTOM_VOICE, SHORT_CLIP, TOLERANCES

TEXT = "The ferry leaves at nine. It is back by five. Mind the gap, please! Thank you."
KEPT = Path("out.wav.resume")


@pytest.fixture(autouse=True)
def codes(tmp_path, monkeypatch):
    """Of each part that has been spoken to its end. Parts are short, and `codes.left` of them end a run."""
    monkeypatch.chdir(tmp_path)
    for name, value in {"BASE_FRAMES": 3, "FRAMES_PER_TOKEN": 0}.items():
        monkeypatch.setattr(f"omnihal.models.qwen3_tts.script.{name}", value)
    for name in ("SHORTEST", "_LOOKBACK"):
        monkeypatch.setattr(f"omnihal.speech.parts.{name}", 12)
    monkeypatch.setattr("omnihal.audio.file.KEPT_AFTER_SECONDS", 0)
    heard, stream_speech = type("Heard", (list,), {"left": -1})(), omnihal.Model.stream_speech

    def stream(self, text, **options):
        part, characters, heard.seed = [], options["resume_from"], options["seed"]
        for chunk in stream_speech(self, text, **options):
            yield chunk
            if not heard.left:  # In the middle of the next part.
                heard.left = -1
                raise KeyboardInterrupt
            part += chunk.codes.tolist()
            if chunk.characters > characters or chunk.finish_reason:
                heard.extend(part)
                part, characters, heard.left = [], chunk.characters, heard.left - 1

    monkeypatch.setattr(omnihal.Model, "stream_speech", stream)
    return heard


def speak(*flags, text=TEXT, model=CUSTOM_VOICE, output="out.wav"):
    fast = ["--device", "cpu", "--kernels", "reference", "--max-batch", "2", "--max-context", "256"]
    return run(["speak", str(model), text, "-o", output, *fast, *map(str, flags)])


def interrupt(codes, *flags, parts=1, **arguments):
    codes.left = parts
    assert speak(*flags, **arguments) == 130


@pytest.fixture
def assert_as_unbroken(codes, monkeypatch):
    """Compares what goes into the encoder, since a lossy one magnifies a difference in rounding."""
    encoded = []
    monkeypatch.setattr(
        "omnihal.audio.encoding.to_pcm16", lambda audio: (encoded.append(audio), to_pcm16(audio))[1]
    )

    def finish(*flags, output="out.wav", **arguments):
        encoded.clear()
        assert speak(*flags, "--resume", output=output, **arguments) == 0
        assert [path.name for path in Path().iterdir()] == [output]
        return list(codes), np.concatenate(encoded)

    def check(*flags, output="out.wav", **arguments):
        resumed, audio = finish(*flags, output=output, **arguments)
        codes.clear()
        unbroken, expected = finish(*flags, "--seed", codes.seed, output=output)
        assert resumed == unbroken
        np.testing.assert_allclose(audio, expected, rtol=0, atol=TOLERANCES["waveform"])

    return check


@pytest.mark.parametrize(
    ("output", "flags"),
    [
        ("out.wav", []),
        ("out.m4a", ["--seed", 3, "--speed", 1.5, "--max-frames", 10]),
    ],
)
@pytest.mark.slow
def test_two_interruptions_change_nothing(codes, assert_as_unbroken, output, flags, caplog):
    interrupt(codes, *flags, output=output)
    kept = Path(f"{output}.resume")
    assert "add --resume" in caplog.text and stat.S_IMODE(kept.stat().st_mode) == 0o600
    assert kept.read_bytes().startswith(b"omnihal resume 1\n") and b"ferry" not in kept.read_bytes()
    interrupt(codes, *flags, "--resume", output=output)
    assert_as_unbroken(*flags, output=output, text=TEXT.replace("back ", "back\r\n"))


@pytest.mark.slow
def test_a_part_that_a_full_disk_cut_short_is_spoken_again(codes, assert_as_unbroken, monkeypatch, capsys):
    interrupt(codes)
    with monkeypatch.context() as patch:

        def full(self, audio):
            raise OSError(errno.ENOSPC, "No space left on device")

        patch.setattr("omnihal.audio.encoding._Plain.add", full)
        assert speak("--resume") == 2 and "No space" in capsys.readouterr().err
    interrupt(codes, "--resume")
    KEPT.write_bytes(KEPT.read_bytes()[:-100] + bytes(50))
    del codes[3:]
    assert_as_unbroken()


def test_a_change_is_named_and_costs_nothing(codes, capsys, tmp_path_factory):
    interrupt(codes, "--top-k", 5, "--language", "en", "--voice", "Ryan")
    flags = ["--resume", "--language", "english", "--voice", "ryan", "--top-k", 5]
    before = {path: path.read_bytes() for path in Path().iterdir()}
    tuned = shutil.copytree(CUSTOM_VOICE, tmp_path_factory.mktemp("model") / "copy")
    weights = (tuned / "model.safetensors").read_bytes()
    (tuned / "model.safetensors").write_bytes(weights[:-4] + bytes([weights[-4] ^ 1]) + weights[-3:])
    for cause, given, arguments in [
        ("add --resume", flags[1:], {}),
        (": the text changed", flags, {"text": TEXT.replace("you", "all")}),
        (": the voice changed", [*flags, "--voice", "aiden"], {}),
        (": --top-k changed", flags[:-2], {}),
        (": --seed and --speed changed", [*flags, "--seed", 1, "--speed", 2], {}),
        (": the dtype changed", [*flags, "--dtype", "bfloat16"], {}),
        (": the model changed", flags, {"model": tuned}),
    ]:
        assert speak(*given, **arguments) == 2 and cause in capsys.readouterr().err
        assert {path: path.read_bytes() for path in Path().iterdir()} == before
    (tuned / "model.safetensors").write_bytes(weights)
    assert speak(*flags, model=tuned) == 0


def test_a_clip_counts_by_its_content(codes, capsys):
    flags = ["--ref-audio", shutil.copy(SHORT_CLIP, "me.wav"), "--x-vector-only-mode", "--resume"]
    interrupt(codes, *flags, model=BASE)
    Path("me.wav").write_bytes(SHORT_CLIP.read_bytes()[:-2] + b"\1\1")
    assert speak(*flags, model=BASE) == 2 and "the voice changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"omnihal resume 2\n{}\n", "newer omnihal"),
        (b"omnihal resume 1\n{}\n", "damaged"),
        (b"My CV", "not omnihal's"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_alone(content, cause, capsys):
    KEPT.write_bytes(content)
    assert speak("--resume") == 2 and cause in capsys.readouterr().err
    assert KEPT.read_bytes() == content


def test_a_second_run_for_the_same_output_is_refused(capsys):
    with locked(KEPT, KEPT):
        assert speak("--resume") == 2 and "another run is writing" in capsys.readouterr().err
        assert KEPT.exists()


@pytest.mark.slow
def test_it_goes_on_after_a_kill(monkeypatch, tmp_path):
    monkeypatch.undo()
    text, output = "All work and no play. " * 150, tmp_path / "out.wav"
    arguments = ["speak", str(CUSTOM_VOICE), text, "--device", "cpu", "--max-batch", "2", "--seed", "3"]
    arguments += ["--non-streaming-mode", "--max-frames", "120", "--resume", "-o"]
    with subprocess.Popen([sys.executable, "-m", "omnihal", *arguments, output]) as child:
        wait_until(lambda: (tmp_path / KEPT).exists() and (tmp_path / KEPT).stat().st_size > 4096, 120)
        child.kill()
    assert child.returncode == -signal.SIGKILL and not output.exists()
    assert run([*arguments, str(output)]) == 0 and list(tmp_path.iterdir()) == [output]
    assert run([*arguments, str(tmp_path / "whole.wav")]) == 0
    resumed, whole = (np.fromfile(tmp_path / name, "<i2") / 32768 for name in ("out.wav", "whole.wav"))
    np.testing.assert_allclose(resumed, whole, rtol=0, atol=TOLERANCES["waveform"])
