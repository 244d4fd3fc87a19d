"""Runs one check of the kit in this process, on a platform in which a test may plant a fault."""

import weakref
from contextlib import suppress

import pytest
import torch

from omnihal.platforms import open_platform
from omnihal.platforms.conformance import Unsupported, platform_rows


def run(platform, name):
    (check,) = (check for check in platform_rows(platform) if check.name == name)
    check.run(platform)


def passes(platform, name):
    try:
        run(platform, name)
    except Unsupported as reason:
        pytest.skip(str(reason))
    return True


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """These tensors are tiny, and threads that wait for each other on a busy machine cost tenfold."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def device(target, monkeypatch):
    """A simulated platform, outside its execution mode."""
    platform = open_platform(**target)
    if not platform.info.simulated:
        pytest.skip("needs --device sim, or --simulate")
    monkeypatch.setattr("omnihal.platforms.sim.graph._graphs_alive", weakref.WeakSet())
    yield platform
    monkeypatch.undo()
    with suppress(RuntimeError):  # What the fault left in flight.
        platform.synchronize()


def on_device(name, faulty):
    """Replaces a tensor method for device tensors alone. `faulty` gets the real one first."""

    def plant(platform, patch):
        real = getattr(torch.Tensor, name)

        def method(x, *arguments):
            return faulty(real, x, *arguments) if x.device == platform.device else real(x, *arguments)

        patch.setattr(torch.Tensor, name, method)

    return plant
