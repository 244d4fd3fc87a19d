"""The commands, as a user types them."""

import codecs
import io
import json
import subprocess
import sys
import wave
from dataclasses import fields

import numpy as np
import pytest

import omnihal
from omnihal.cli import run
from omnihal.cli.flags import LoadFlags
from omnihal.platforms.ops import OPS
from omnihal.platforms.registry import probe
from omnihal.runtime.settings import Settings
from tests.speech_cases import CASES, CUSTOM_VOICE, TOLERANCES, golden
from tests.text_cases import SMOLLM, smollm_folder

SPEAK = ["speak", str(CUSTOM_VOICE), "--device", "cpu", "--temperature", "0"]
TINY = ["tiny-text", "--random-weights", "--device", "cpu"]


def device_flags(target):
    simulate = target["simulate"]
    options = ["--simulate-options", simulate] if isinstance(simulate, str) else []
    return ["--device", target["device"], *["--simulate"] * bool(simulate), *options]


@pytest.mark.parametrize("arguments", [["--help"], ["speak", "--help"], ["generate"]])
def test_help_and_usage_errors_do_not_import_torch(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "omnihal", *arguments], capture_output=True, text=True
    )
    imported = {line.rsplit("|", 1)[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (0 if "--help" in arguments else 2)
    assert "typer" in imported and not {"torch", "numpy"} & imported


def test_every_setting_has_a_flag():
    assert set(LoadFlags().settings()) == {field.name for field in fields(Settings)}


def test_generate_reads_its_prompt_from_standard_input_or_a_file(capsys, monkeypatch, tmp_path):
    saved = "Hé\r\nyou\r\n".encode("utf-8-sig")
    (tmp_path / "prompt.txt").write_bytes(saved)
    replies = []
    for source in (["Hé\nyou"], [], ["-"], ["--file", str(tmp_path / "prompt.txt")], ["Hé\nyou\n"]):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved)))
        assert run(["generate", *TINY, *source, "--max-tokens", "6", "--max-context", "16"]) == 0
        replies.append(capsys.readouterr().out)
    assert [reply == replies[0] for reply in replies] == [True] * 4 + [False]


def test_generate_takes_a_bias_penalties_and_stop_ids(capsys):
    flags = ["--logit-bias", '{"33": 100, "34": 95, "35": 90}', "--stop-token-ids", "35"]
    penalties = ["--presence-penalty", "2", "--frequency-penalty", "2"]
    assert run(["generate", *TINY, "Hi", *flags, *penalties, "--max-tokens", "20"]) == 0
    printed = capsys.readouterr()
    assert set(printed.out) == set("AB\n") and "length limit" not in printed.err


def test_generate_prints_only_the_text_to_standard_output(capsys):
    assert run(["generate", *TINY, "Hi", "--max-tokens", "9", "--temperature", "1", "--seed", "3"]) == 0
    printed = capsys.readouterr()
    with omnihal.load("tiny-text", random_weights=True, device="cpu") as model:
        assert printed.out == model.generate("Hi", max_tokens=9, temperature=1, seed=3).text + "\n"
    assert "length limit" in printed.err


@pytest.mark.heavy
def test_speak_writes_the_golden_and_says_when_the_device_is_simulated(target, tmp_path, capsys):
    case, path = CASES["cv_eos_earliest"], tmp_path / "out.wav"
    voice = ["--voice", "Aiden", "--language", "English", "--no-non-streaming-mode", "--dtype", "float32"]
    voice += ["--min-frames", "2"]
    assert run([*SPEAK, *device_flags(target), case["inputs"]["text"], *voice, "-o", str(path)]) == 0
    with wave.open(str(path)) as file:
        audio = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    np.testing.assert_allclose(audio, golden(case)["waveform"], rtol=0, atol=TOLERANCES["waveform"])
    assert ("simulated" in capsys.readouterr().err) == (target["device"] == "sim" or bool(target["simulate"]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "stdin"])
@pytest.mark.slow
def test_text_files_as_people_save_them_give_the_same_audio(tmp_path, monkeypatch, encoding):
    saved, file = "\r\nDéjà vu.\r\n你好\r\n\r\n", tmp_path / "text.txt"
    file.write_bytes(saved.encode("utf-8" if encoding == "stdin" else encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(file.read_bytes())))
    for name, source in (
        ("a.pcm", ["Déjà vu.\n你好"]),
        ("b.pcm", [] if encoding == "stdin" else ["--file", str(file)]),
    ):
        assert run([*SPEAK, *source, "--max-frames", "2", "-o", str(tmp_path / name)]) == 0
    assert (tmp_path / "a.pcm").read_bytes() == (tmp_path / "b.pcm").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "./nowhere", "Hi"], "there is no folder './nowhere'"),
        (["generate", *TINY, ""], "the prompt is empty"),
        (["generate", *TINY, "--json-schema", "-"], "cannot both"),
        (["generate", *TINY, "Hi", "--logit-bias", "5=1"], "logit_bias must be a JSON object"),
        (["generate", *TINY, "Hi", "--device", "tpu"], "unknown device 'tpu'"),
        (["generate", *TINY, "Hello there", "--max-context", "8"], "context of 8"),
        (["generate", *TINY, "Hi", "--max-tokens", "many"], "--max-tokens"),
        (["generate", *TINY, "Hi", "--colour"], "--colour"),
        ([*SPEAK, "Hi", "-o", "out.wav", "--voice", "ryna"], "unknown voice 'ryna'"),
        ([*SPEAK, "Hi", "-o", "out.txt"], "format of out.txt"),
        ([*SPEAK, "Hi", "-o", "missing/out.wav"], "there is no folder missing"),
        ([*SPEAK, "-o", "out.wav", "--file", "missing.txt"], "cannot read missing.txt"),
        ([*SPEAK, "-o", "out.wav", "--file", "latin.txt"], "unreadable encoding"),
        ([*SPEAK, "-o", "out.wav", "--file", "unmarked.txt"], "unreadable encoding"),
        (["platforms", "--device", "tpu"], "unknown device"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gives_one_line_and_status_2(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin.txt").write_bytes("déjà".encode("latin-1"))
    (tmp_path / "unmarked.txt").write_bytes("Hi".encode("utf-16").removeprefix(codecs.BOM_UTF16))
    assert run(arguments) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and len(printed.err.splitlines()) == 1 and cause in printed.err
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(("device", "remedy"), [("musa", "torch_musa"), ("cuda", "cuda")])
def test_an_absent_device_says_what_to_install(device, remedy, capsys):
    if probe(device).usable:
        pytest.skip(f"{device} is present")
    assert run(["generate", *TINY, "Hi", "--device", device]) == 2
    assert remedy in capsys.readouterr().err.removeprefix(f"omnihal: {device} is not usable").lower()


@pytest.mark.heavy
def test_platforms_names_a_kernel_for_each_op_and_dtype(target, capsys):
    assert run(["platforms", "--json", *device_flags(target)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {"name": "cpu", "usable": True, "simulated": False, "reason": ""} in report["platforms"]
    expected = {(op, dtype) for op in OPS for dtype in report["device"]["dtypes"]}
    assert {(row["op"], row["dtype"]) for row in report["kernels"]} == expected
    assert report["fallbacks"] == []
    assert run(["platforms", *device_flags(target)]) == 0
    assert ("(simulated)" in capsys.readouterr().out) == report["device"]["simulated"]


@pytest.mark.parametrize(("model", "unit"), [("tiny-text", "token"), ("tiny-speech", "frame")])
def test_bench_needs_no_download_and_runs_every_step(model, unit, capsys, monkeypatch):
    monkeypatch.setattr("omnihal.bench.bandwidth.BUFFER_BYTES", 2**20)
    arguments = [
        "bench",
        model,
        "--device",
        "cpu",
        "--steps",
        "3",
        "--repeats",
        "1",
        "--batch",
        "1",
        "--batch",
        "2",
    ]
    assert run([*arguments, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["weights"], result["unit"], result["stats"]["cached_tokens"]) == ("random", unit, 0)
    assert [row["batch"] for row in result["batches"]] == [1, 2]
    assert result["stats"]["eager_decode_steps"] + result["stats"]["graph_replays"] >= 2 * 2 * 3


@pytest.mark.parametrize(
    "arguments", [[*SPEAK, "Hi", "--voice", "ryna", "-o", "a.wav"], ["generate", *TINY, ""]]
)
def test_a_bad_request_is_refused_before_the_weights_are_fetched(arguments, monkeypatch):
    monkeypatch.setattr("omnihal.plan.Plan.download", lambda self: pytest.fail("it fetched the weights"))
    assert run(arguments) == 2


def test_a_file_that_cannot_be_made_is_refused_before_the_weights_are_fetched(tmp_path, monkeypatch):
    monkeypatch.setattr("omnihal.plan.Plan.download", lambda self: pytest.fail("it fetched the weights"))
    (tmp_path / "out.wav").symlink_to("missing/out.wav")
    assert run([*SPEAK, "Hi", "-o", str(tmp_path / "out.wav")]) == 2


@pytest.mark.slow
def test_a_cached_model_draws_no_download_bars():
    smollm_folder()
    script = f"import omnihal; omnihal.load({SMOLLM!r}, device='cpu').close()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "%|" not in done.stderr
