"""Servers that the tests share. A test leaves them idle, and removes the voices that it saved."""

import pytest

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
