"""Servers that the tests share. A test leaves them idle, and removes the voices that it saved."""

import pytest

from tests.image_cases import DATA, TINY
from tests.speech_cases import FOLDER


def _speech_server(checkpoint, voices):
    pytest.importorskip("fastapi")
    from tests.servers import SMALL, serve

    return serve(FOLDER / "checkpoints" / checkpoint, *SMALL, "--dtype", "float32", "--voices-dir", voices)


@pytest.fixture(scope="session")
def custom_voice_server(tmp_path_factory):
    with _speech_server("custom-voice", tmp_path_factory.mktemp("voices")) as server:
        yield server


@pytest.fixture(scope="session")
def base_server(tmp_path_factory):
    with _speech_server("base", tmp_path_factory.mktemp("voices")) as server:
        yield server


@pytest.fixture(scope="session")
def image_server():
    pytest.importorskip("fastapi")
    from tests.servers import serve

    load = ("--dtype", "float32", "--max-batch", 4, "--max-context", 2048, "--kv-tokens", 8192)
    defaults = ("--steps", 2, "--cfg-scale", 1, "--size", "64x64")
    media = ("--allowed-local-media-path", DATA / "inputs")
    with serve(TINY, *load, *defaults, *media) as server:
        yield server
