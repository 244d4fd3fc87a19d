"""The Platform stays small, works with only a device, and stands alone."""

import subprocess
import sys

import pytest
import torch

from ci import ROOT
from ci.boundary import check_source, sources
from omnihal.platforms import Platform, WorkerSettings
from omnihal.platforms.errors import DeviceUnavailable


def test_the_platform_has_at_most_16_members():
    members = [name for name in dir(Platform()) if not name.startswith("_")]
    assert len(members) <= 16, members


def test_the_runtime_reaches_hardware_only_through_the_platform():
    """`python -m ci.boundary` holds every folder to this."""
    paths = [path for path in sources(ROOT) if path.startswith("runtime/")]
    found = [v for path in paths for v in check_source(path, (ROOT / path).read_text(encoding="utf-8"))]
    assert paths and found == []


def test_the_base_class_works_with_only_a_device():
    platform = Platform()
    assert Platform.probe().usable and platform.kernels("project") == ()
    assert set(platform.info.defaults) == {"streams", "events", "pinning", "memory"}
    with platform.configure_worker(0, WorkerSettings(torch.float32)), platform.execution_mode():
        assert torch.is_inference_mode_enabled()
    platform.release_memory()
    assert 0 < platform.memory().free <= platform.memory().total
    assert not platform.info.graphs
    with pytest.raises(DeviceUnavailable, match="has no graphs"):
        platform.capture()


def test_a_device_that_torch_lacks_is_reported_by_the_probe():
    class Missing(Platform):
        device_type = "abacus"

    probe = Missing.probe()
    assert not probe.usable and "torch has no abacus backend" in probe.reason


def test_a_copy_on_a_second_stream_arrives_once_its_event_passes(platform):
    source = torch.arange(5, device=platform.device) * 2
    pinned = platform.allocate_pinned((5,), torch.int64)
    computed, copied, side = platform.event(), platform.event(), platform.stream()
    platform.current_stream().record(computed)
    side.wait(computed)
    side.copy(pinned, source)
    side.record(copied)
    copied.synchronize()
    assert copied.query() and pinned.tolist() == [0, 2, 4, 6, 8]


def test_a_pinned_buffer_made_in_inference_mode_is_writable_outside_it(platform):
    with torch.inference_mode():
        pinned = platform.allocate_pinned([2, 3], torch.int32)
    with torch.inference_mode(False):
        pinned.fill_(7)
    assert (pinned.device.type, pinned.dtype, pinned.tolist()) == ("cpu", torch.int32, [[7] * 3] * 2)


STANDING_ALONE = """
import importlib, pkgutil, sys
import torch

before = set(sys.modules)
import omnihal.platforms as platforms

# Triton's kernels need Triton, and the simulator and a vendor's imitation load more of torch.
OPTIONAL = {"triton", "sim", "musa"}
for package in (platforms, importlib.import_module("omnihal.platforms.ops")):
    for module in pkgutil.iter_modules(package.__path__):
        if module.name not in OPTIONAL:
            importlib.import_module(f"{package.__name__}.{module.name}")
platforms.open_platform("cpu").kernels("sample")
for name in sorted(set(sys.modules) - before):
    if name.partition(".")[0] not in {*sys.stdlib_module_names, "torch"}:
        print(name)
"""


@pytest.mark.slow
def test_platforms_import_only_torch_and_themselves(pytestconfig):
    command = [sys.executable, "-c", STANDING_ALONE]
    loaded = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True).split()
    assert "omnihal.platforms.ops.table" in loaded
    assert [name for name in loaded if not name.startswith("omnihal.platforms")] == ["omnihal"]
