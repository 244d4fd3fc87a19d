import pytest

import omnihal
from tests.speech_cases import BASE, CUSTOM_VOICE


def _loaded(folder, **settings):
    with omnihal.load(folder, device="cpu", dtype="float32", max_batch=8, **settings) as model:
        yield model
        stats = model.stats()
    assert (stats.free_pages, stats.running, stats.waiting) == (stats.total_pages, 0, 0)


@pytest.fixture(scope="module")
def model():
    yield from _loaded(CUSTOM_VOICE)


@pytest.fixture(scope="module")
def voices(tmp_path_factory):
    return omnihal.Voices(tmp_path_factory.mktemp("voices"))


@pytest.fixture(scope="module")
def base(voices):
    yield from _loaded(BASE, voices_dir=voices.folder)


@pytest.fixture
def short_parts(monkeypatch):
    """Each part stops after a few frames more than it has tokens."""
    monkeypatch.setattr("omnihal.models.qwen3_tts.script.BASE_FRAMES", 3)
    monkeypatch.setattr("omnihal.models.qwen3_tts.script.FRAMES_PER_TOKEN", 1)
    monkeypatch.setattr("omnihal.speech.parts.SHORTEST", 12)
    monkeypatch.setattr("omnihal.speech.parts._LOOKBACK", 12)
