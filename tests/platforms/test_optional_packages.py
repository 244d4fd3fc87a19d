"""A package that is missing or half installed costs its own fast path, and a broken one is named."""

import os
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from omnihal.platforms import Accelerator, Platform, open_platform, simulation
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.platforms.fallbacks import Fallbacks, warn_once
from omnihal.platforms.kernels.flash_attention import flash_attention_kernels
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.registry import best_platform
from omnihal.platforms.triton import triton_kernels
from tests.platforms.kernels.flash_stand_ins import install
from tests.platforms.offering import Offering

OPTIONAL = "av soxr llguidance httpx huggingface_hub fastapi uvicorn ray transformers triton flash_attn"
UNLINKED = "raise OSError('undefined symbol: _ZN3c10')"
each_damage = pytest.mark.parametrize("source", [UNLINKED, "import its_binary", "raise SystemExit(3)", ""])


@pytest.fixture
def half_install(tmp_path, monkeypatch):
    """Puts a package with this source in the place of any that is there."""

    def put(name, source):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(sys.modules, name, None)  # So that the package is forgotten afterwards.
        for loaded in list(sys.modules):
            if f"{loaded}.".startswith(f"{name}.") or loaded.startswith(f"omnihal.platforms.{name}."):
                monkeypatch.delitem(sys.modules, loaded)
        warn_once.cache_clear()

    return put


def test_text_and_speech_run_with_no_optional_package(children):
    script = f"""
        sys.modules.update(dict.fromkeys({OPTIONAL.split()}))
        from omnihal.cli import run

        flags = ["Hi", "--random-weights", "--device", "cpu"]
        statuses = []
        for command in ("generate tiny-text --max-tokens 2", "speak tiny-speech --max-frames 1 -o hi.wav"):
            statuses.append(run(command.split() + flags))
        print(f"\\n{{statuses}}")
    """
    assert children.run(script)[-1] == "[0, 0]"
    assert (children.folder / "hi.wav").read_bytes().startswith(b"RIFF")


@each_damage
def test_a_broken_triton_gives_way_to_the_references_with_one_warning(half_install, caplog, source):
    half_install("triton", source)
    offered = Offering(**{name: triton_kernels(name, dependent_launch=True) for name in OPS})
    selector = Selector(offered, Fallbacks(strict=True))
    choices = [selector.choose(op, op.examples[-1]) for op in OPS.values()]
    assert [choice.kernel for choice in choices] == [None] * len(OPS)
    assert choices[0].passed_over[0].startswith("triton: does not import")
    assert [message.startswith("running without triton") for message in caplog.messages] == [True]


def test_a_broken_flash_attn_is_named_only_as_the_release_that_is_installed(
    half_install, monkeypatch, caplog
):
    install(monkeypatch)
    monkeypatch.delitem(sys.modules, "flash_attn.cute")
    half_install("flash_attn", UNLINKED)
    monkeypatch.setattr(metadata, "version", lambda name: "2.8.3" * (name == "flash-attn"))
    kernels = flash_attention_kernels("paged_attention", "cuda")
    assert all(kernel.declines(OPS["paged_attention"].examples[0]) for kernel in kernels)
    assert caplog.messages == [
        "running without flash-attn 2: does not import (OSError: undefined symbol: _ZN3c10); reinstall it"
    ]


@each_damage
def test_auto_says_that_it_passes_over_a_broken_vendor_package(half_install, caplog, source):
    if simulation.simulated_device() == "musa" or best_platform() != "cpu":
        pytest.skip("needs a process with only the CPU")
    half_install("torch_musa", source)
    caplog.clear()
    assert [best_platform(), best_platform()] == ["cpu", "cpu"]
    assert [message.startswith("auto passes over musa: torch_musa") for message in caplog.messages] == [True]
    with pytest.raises(DeviceUnavailable, match=r"musa is not usable: torch_musa .*; reinstall it"):
        open_platform("musa")


def test_a_vendor_package_that_breaks_torch_is_one_line_with_the_way_out(children, pytestconfig):
    children.write("torch_musa.py", UNLINKED)
    children.entry_point("torch.backends", "torch_musa", "torch_musa:_autoload")
    environment = os.environ | {"PYTHONPATH": str(children.folder), "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "omnihal", "platforms"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert all(part in done.stderr for part in ("torch_musa", "undefined symbol", "BACKEND_AUTOLOAD=0"))


@pytest.mark.parametrize(
    ("lacking", "graphs", "streams"),
    [(None, True, True), ("CPUGraph", False, True), ("graph_pool_handle", False, True)]
    + [(name, False, False) for name in ("Stream", "Event", "stream", "current_stream", "synchronize")],
)
def test_an_accelerator_claims_only_what_its_module_has_whole(monkeypatch, lacking, graphs, streams):
    names = ["Stream", "Event", "stream", "current_stream", "synchronize", "CPUGraph", "graph_pool_handle"]
    with monkeypatch.context() as patch:
        patch.setattr(torch, Platform.device_type, SimpleNamespace(**dict.fromkeys({*names} - {lacking})))
        info = Accelerator().info
    assert (info.graphs, "streams" not in info.defaults) == (graphs, streams)
