"""`pytest --device NAME [--simulate]` runs the tests that use a device on that platform."""

import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

from omnihal.platforms import WorkerSettings, open_platform

pytest_plugins = ["tests.platforms.simulated"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the platform under test")
    parser.addoption("--simulate", action="store_true", help="run that platform over the simulator")
    parser.addoption("--quantised-checkpoints", help="a folder from ci.oracles, in place of tests/data's")
    parser.addoption("--simulate-options", default="", help="the simulator's switches, as in arch=2.1")


def pytest_configure(config):
    config.addinivalue_line("markers", "device: uses the platform under test (set by the `target` fixture)")
    config.addinivalue_line("markers", "heavy: too much arithmetic for Triton's interpreter")
    config.addinivalue_line("markers", "browser: drives the Chromium on PATH")
    config.addinivalue_line("markers", "cluster: starts a local Ray cluster")
    config.addinivalue_line("markers", "frameworks: needs the packages that ci/frameworks.sh installs")
    config.addinivalue_line("markers", "large_download: needs a model that no other test does")
    config.addinivalue_line("markers", "limits: feeds a limit a huge input; needs Linux")
    config.addinivalue_line(
        "markers", "ranks: more ways to split and to launch a model than the default jobs try"
    )
    config.addinivalue_line("markers", "slow: runs in `make test-all`, and not in `make test`")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "target" in item.fixturenames:
            item.add_marker("device")
        if "children" in item.fixturenames:  # Each child imports torch.
            item.add_marker("slow")
        if config.getoption("device") == "interpreter" and item.get_closest_marker("heavy"):
            item.add_marker(pytest.mark.skip(reason="too slow in Triton's interpreter"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No verdict from an earlier run stands in for a comparison. Downloads stay where they are."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def private_voices(tmp_path_factory):
    """No test sees or changes the user's saved voices."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Closing a model collects garbage, which would walk all that the earlier test files have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def target(request):
    """The settings of `omnihal.load` and `open_platform` that name the platform under test."""
    option = request.config.getoption
    return {"device": option("device"), "simulate": option("simulate_options") or option("simulate")}


@pytest.fixture
def platform(target):
    """The platform under test, configured for true float32 and in its execution mode."""
    platform = open_platform(**target)
    with platform.configure_worker(0, WorkerSettings(torch.float32)), platform.execution_mode():
        yield platform


@pytest.fixture(scope="session")
def trained_qwen3(tmp_path_factory):
    """A checkpoint that thinks and calls tools, in the few chats of `tests/chat_cases.py`."""
    from tests.chat_cases import train_qwen3

    return train_qwen3(tmp_path_factory.mktemp("qwen3"))
