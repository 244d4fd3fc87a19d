"""The bound on restarts, with the engine in a thread."""

import os
import shutil

import pytest

pytest.importorskip("fastapi")

from omnihal.plan import Plan
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.settings import Settings
from omnihal.server import supervisor
from omnihal.server.listings import Listing
from omnihal.server.options import ServerOptions
from omnihal.server.server import Server
from tests.servers import wait_until
from tests.speech_cases import CUSTOM_VOICE


def service(folder=CUSTOM_VOICE, **settings):
    small = {"device": "cpu", "worker": "thread", "max_batch": 1, "max_context": 16, "kernels": "reference"}
    return Server([Listing(Plan.make(folder, Settings.parse(**small, **settings)))], ServerOptions())


def test_a_first_load_that_fails_is_not_tried_again():
    failing = service(kv_tokens=2**31 - 1)
    with pytest.raises(InvalidRequest, match="KV pool"):
        failing.load(wait=True)
    assert failing.phase == "failed"
    assert b"omnihal_worker_restarts_total 0.0" in failing.metrics.render([])


@pytest.mark.slow
def test_a_restarted_worker_refuses_weights_that_have_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_PAUSE_SECONDS", 0)
    serving = service(folder := shutil.copytree(CUSTOM_VOICE, tmp_path / "model"))
    serving.load(wait=True)
    os.utime(folder / "model.safetensors", ns=(1, 1))
    serving.supervisor.models[0].close()
    wait_until(lambda: serving.phase == "failed")
    assert "have changed since the load" in str(serving.supervisor.failure)


def test_restarts_are_bounded(monkeypatch):
    def fail(plan):
        raise RuntimeError("the device has gone")

    monkeypatch.setattr(supervisor, "_PAUSE_SECONDS", 0)
    dying = service()
    dying.load(wait=True)
    monkeypatch.setattr(Plan, "start_together", fail)
    dying.supervisor.models[0].close()
    wait_until(lambda: dying.phase == "failed")
    assert "the device has gone" in str(dying.supervisor.failure)
    assert b"omnihal_worker_restarts_total 3.0" in dying.metrics.render([])
