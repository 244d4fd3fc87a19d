"""Listening for a turn leaves torch's threads to the engine."""

import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch

pytest.importorskip("fastapi")

from omnihal.platforms.host_cores import using_threads
from omnihal.server.realtime import turn_detector


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.skipif(not find_spec("silero_vad"), reason="needs silero-vad")
def test_it_takes_one_thread_and_a_later_engine_keeps_its_own(monkeypatch):
    def listen():
        assert turn_detector.TurnDetector(16_000, 0).add(0.5, 500, bytes(2048)) == []
        return torch.get_num_threads()

    for name in ("silero_vad", "silero_vad.model"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    turn_detector._model.cache_clear()
    with using_threads(3):
        assert [in_a_new_thread(each) for each in (listen, listen, torch.get_num_threads)] == [1, 1, 3]
