"""`auto` compares an unproven platform with the CPU, and says why it leaves an accelerator idle."""

import pytest
import torch

from omnihal.platforms import presence, registry
from omnihal.platforms.fallbacks import warn_once
from tests.platforms.backends import GENERATE, install_backend

CHOOSE = """
    import logging
    from omnihal.platforms.fallbacks import warn_once

    logging.getLogger("omnihal").addHandler(logging.StreamHandler(sys.stdout))
    for _ in range(2):
        warn_once.cache_clear()
        print(registry.best_platform())
"""
ABORTING = """
    import os
    from omnihal.platforms import Platform, Plugin

    class Aborting(Platform):
        device_type = "meta"

        def __init__(self, index=0):
            os.write(2, b"no code for this card")
            os._exit(70)

    PLUGIN = Plugin(Aborting, interface=1)
"""
COMPARING = "comparing {} with the CPU, once, since it is not proven on hardware"


@pytest.fixture
def only_the_cpu(tmp_path, monkeypatch):
    if registry.best_platform() != "cpu":
        pytest.skip("needs a machine with only the CPU")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    warn_once.cache_clear()


def test_a_sound_backend_is_compared_once_and_then_taken(children, only_the_cpu):
    install_backend(children)
    assert children.run(CHOOSE + GENERATE + "    show('auto')", autoload=True) == [
        COMPARING.format("generic"),
        "generic",
        "generic",
        f"generic () True {hasattr(torch.accelerator, 'Graph')}",
    ]


def test_one_that_crashes_and_one_that_is_wrong_give_way_and_stay_refused(children, only_the_cpu):
    install_backend(children, rules="sim.Rules(tf32=lambda: True)")
    children.write("aborting.py", ABORTING)
    children.entry_point(registry.ENTRY_POINT_GROUP, "aborting", "aborting:PLUGIN")
    first, crash, second, wrong, taken, *again = children.run(CHOOSE, autoload=True)
    assert (first, second, taken) == (COMPARING.format("aborting"), COMPARING.format("generic"), "cpu")
    assert crash.startswith("auto passes over aborting: ") and "status 70: no code for this card" in crash
    assert wrong.startswith("auto passes over generic: project in float32 does not match the CPU's")
    assert "run omnihal check --device generic, or delete " in wrong
    assert again == [crash, wrong, "cpu"]


def test_a_card_that_this_torch_cannot_use_is_named_with_what_to_install(only_the_cpu, monkeypatch, caplog):
    monkeypatch.setattr(presence, "glob", lambda pattern: [pattern] if pattern == "/dev/kfd" else [])
    caplog.clear()
    assert registry.best_platform() == "cpu"
    (message,) = caplog.messages
    assert message.startswith("auto passes over rocm: ") and "ROCm build of torch" in message
