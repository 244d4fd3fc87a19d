import socket

import pytest

pytest.importorskip("fastapi")

from omnihal.cli import run
from omnihal.server import hosting
from tests.image_cases import CASES, DATA, TINY
from tests.speech_cases import CUSTOM_VOICE

COMMAND = ["serve", str(CUSTOM_VOICE), "--device", "cpu", "--port", "0"]


@pytest.fixture
def hosted(monkeypatch):
    """What would have been served, and where."""
    seen = []
    monkeypatch.setattr(
        hosting, "host", lambda service, listener: seen.extend([service, listener.getsockname()])
    )
    return seen


def test_the_peers_flags_are_aliases(hosted, monkeypatch):
    monkeypatch.setenv("OMNIHAL_API_KEY", "secret")
    flags = "--enforce-eager --tensor-parallel-size 1 --max-model-len 99 --max-num-seqs 3 --max-batch 3"
    more = "--gpu-memory-utilization 0.5 --served-model-name tiny --voice-alias Alloy=ryan"
    assert run([*COMMAND, *flags.split(), *more.split()]) == 0
    service, (address, _) = hosted
    settings = service.plan.settings
    assert (settings.graphs, settings.max_context, settings.max_batch) == (False, 99, 3)
    assert (settings.memory_fraction, settings.worker, address) == (0.5, "process", "127.0.0.1")
    assert (service.model_name, service.options.api_key) == ("tiny", "secret")
    assert service.options.voice_aliases == {"alloy": "ryan"}


def test_the_peers_flags_for_ranks_and_adapters_become_settings(hosted):
    lora = str(DATA / CASES["t2i_lora_8step"]["lora"])
    flags = ["--tensor-parallel-size", "2", "--cfg-parallel-size", "3", "--lora-path", lora]
    assert run(["serve", str(TINY), *COMMAND[2:], *flags, "--enable-sleep-mode", "--steps", "8"]) == 0
    settings = hosted[0].plan.settings
    assert (settings.tensor_parallel, settings.cfg_parallel, settings.lora) == (2, 3, lora)
    assert hosted[0].options.image_defaults == {"steps": 8}


def test_a_bad_default_for_images_is_refused_at_the_start(hosted, capsys):
    assert run(["serve", str(TINY), *COMMAND[2:], "--size", "100x100"]) == 2
    assert "multiples of 32" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-num-seqs", "2", "--max-batch", "3"], "conflicts with --max-batch 3"),
        (["--lora-path", "one", "--lora", "other"], "conflicts with --lora other"),
        (["--steps", "8"], "draw"),
        (["--size", "big"], "WIDTHxHEIGHT"),
        (["--voice-alias", "alloy"], "NAME=VOICE"),
        (["--voice-alias", "alloy=ryna"], "'ryna'; choose from"),
        (["--allowed-media-domain", "https://clips.example"], "host name"),
        (["--api-key", ""], "--api-key"),
        (["--device", "abacus"], "abacus"),
        (["--port", "BUSY"], "in use"),
    ],
)
def test_a_mistake_is_one_line(hosted, capsys, flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run([*COMMAND, *(flag.replace("BUSY", str(taken.getsockname()[1])) for flag in flags)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
