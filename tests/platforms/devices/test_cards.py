"""What each platform makes of a card, given the answers of torch's module for it."""

from types import SimpleNamespace

import pytest
import torch

from omnihal.platforms import Accelerator, built_in_plugin, open_platform
from omnihal.platforms.errors import DeviceUnavailable


@pytest.fixture
def card(monkeypatch):
    def info(name, **answers):
        platform = built_in_plugin(name).platform
        module = {name: lambda *device, answer=answer: answer for name, answer in answers.items()}
        with monkeypatch.context() as patch:
            patch.setattr(torch, platform.device_type, SimpleNamespace(**module))
            return platform()

    return info


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [((6, 1), torch.float32), ((7, 0), torch.float16), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)],
)
def test_an_nvidia_card_defaults_to_the_dtype_of_its_tensor_cores(card, capability, dtype):
    assert card("cuda", get_device_capability=capability).info.default_dtype == dtype


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("gfx942:sramecc+:xnack-", torch.bfloat16), ("gfx1100", torch.bfloat16), ("gfx1030", torch.float16)],
)
def test_an_amd_card_goes_by_its_architecture_and_never_launches_like_hopper(card, architecture, dtype):
    pytest.importorskip("triton")
    properties = SimpleNamespace(gcnArchName=architecture)
    platform = card("rocm", get_device_capability=(9, 4), get_device_properties=properties)
    assert (platform.info.name, platform.info.default_dtype) == ("rocm", dtype)
    (kernel,) = platform.kernels("rms_norm")
    assert kernel.run.keywords["dependent"] is False


def test_the_owner_of_an_amd_card_is_sent_to_rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(DeviceUnavailable, match=r"use --device rocm|only simulates it"):
        open_platform("cuda")


def test_an_intel_driver_whose_free_memory_never_falls_is_bounded_by_the_allocator(card):
    properties = SimpleNamespace(total_memory=100, is_integrated_gpu=False)
    platform = card("xpu", get_device_properties=properties, mem_get_info=(100, 100), memory_reserved=60)
    assert (platform.memory().free, platform.memory().total) == (40, 100)


def test_an_integrated_intel_gpu_shares_the_hosts_memory(card):
    properties = SimpleNamespace(total_memory=2**60, is_integrated_gpu=True, driver_version="1")
    platform = card("xpu", get_device_properties=properties, mem_get_info=(2**60, 2**60), memory_reserved=0)
    assert platform.info.shares_host_memory and not platform.info.is_host
    assert platform.memory().free < 2**50


def test_synchronize_gets_a_device_only_where_it_takes_one(monkeypatch):
    class Gaudi(Accelerator):
        device_type = "hpu"

    calls = []
    for synchronize in (lambda: calls.append(None), lambda device=None: calls.append(device)):
        monkeypatch.setattr(torch, "hpu", SimpleNamespace(synchronize=synchronize), raising=False)
        Gaudi(1).synchronize()
    assert calls == [None, torch.device("hpu:1")]
