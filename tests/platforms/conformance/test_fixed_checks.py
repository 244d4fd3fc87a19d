"""Each of the kit's fixed checks passes, and then fails on a platform with the fault that it is for."""

# ruff: noqa: F811 (the `device` fixture is imported)

import threading
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from omnihal.platforms import Event, Memory, Probe, Stream, accelerator, open_platform
from omnihal.platforms.conformance import Failed, Unsupported, platform_rows
from omnihal.platforms.conformance.behaviour import BEHAVIOUR_CHECKS
from omnihal.platforms.conformance.graphs import GRAPH_CHECKS
from omnihal.platforms.conformance.members import MEMBER_CHECKS
from omnihal.platforms.conformance.ordering import ORDERING_CHECKS
from tests.platforms.conformance.running import device, on_device, one_thread, passes, run  # noqa: F401
from tests.platforms.offering import Offering

FIXED_CHECKS = [check.name for check in (*MEMBER_CHECKS, *ORDERING_CHECKS, *GRAPH_CHECKS, *BEHAVIOUR_CHECKS)]


def test_checks_have_distinct_names_and_a_remedy(target):
    checks = platform_rows(open_platform(**target))
    assert len({check.name for check in checks}) == len(checks)
    assert all(check.remedy and " " not in check.name for check in checks)


# Faults of any platform. Each takes the platform and pytest's monkeypatch.


def member(name, value):
    return lambda platform, patch: patch.setattr(type(platform), name, value)


def wrong_default_dtype(platform, patch):
    info = replace(platform.info, dtypes=(torch.float32,), default_dtype=torch.bfloat16)
    patch.setattr(type(platform), "info", info)


@contextmanager
def leaks_a_flag(self, rank, settings):
    torch.set_float32_matmul_precision("medium")
    yield


def rounds_products(platform, patch):
    linear = F.linear
    patch.setattr(F, "linear", lambda x, weight: linear(x.half().float(), weight.half().float()))


def binds_one_thread(platform, patch):
    def configure_worker(self, rank, settings):
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("no device is bound")
        return nullcontext()

    patch.setattr(type(platform), "configure_worker", configure_worker)


HOST_FAULTS = {
    "platform/probe": (member("probe", classmethod(lambda cls: Probe(False, "no card"))), "no card"),
    "platform/info": (wrong_default_dtype, "not among the dtypes"),
    "platform/device": (member("device_type", "meta"), "lies on cpu"),
    "platform/configure_worker": (member("configure_worker", leaks_a_flag), "leaves torch's settings"),
    "platform/execution_mode": (member("execution_mode", lambda self: nullcontext()), "autograd"),
    "platform/kernels": (member("kernels", lambda self, op: [torch.add]), "more than Kernels"),
    "platform/allocate_pinned": (
        member("allocate_pinned", lambda self, shape, dtype: torch.empty(shape, dtype=dtype)),
        "inference tensor",
    ),
    "platform/memory": (member("memory", lambda self: Memory(free=8, total=2)), "8 bytes of 2"),
    "torch/true-float32": (rounds_products, "linear in a float32 worker: it is off"),
    "torch/second-thread": (binds_one_thread, "no device is bound"),
}


@pytest.mark.parametrize("name", HOST_FAULTS)
def test_a_member_with_a_fault_fails_its_check(name, monkeypatch, request):
    plant, detail = HOST_FAULTS[name]
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    assert passes(Offering(), name)
    platform = Offering()
    plant(platform, monkeypatch)
    with pytest.raises((Failed, RuntimeError), match=detail):
        run(platform, name)


# Faults that need a device.


def patched(owner, name, value):
    return lambda platform, patch: patch.setattr(owner, name, value)


def in_capture(faulty):
    def plant(platform, patch):
        real = platform.capture
        patch.setattr(platform, "capture", lambda: contextmanager(faulty)(platform, real))

    return plant


def keeps_memory(platform, patch):
    real, seen = platform.memory, []

    def memory():
        seen.append(real().free)
        return Memory(min(seen), real().total)

    patch.setattr(platform, "memory", memory)


def runs_the_capture(platform, real):
    with real() as graph:
        yield graph
    graph.replay()


def replays_nothing(platform, real):
    with real() as graph:
        yield graph
    graph.replay = lambda: None


def keeps_the_latest_graph(platform, real):
    if older := vars(platform).pop("latest_graph", None):
        older.release()
    with real() as graph:
        yield graph
    platform.latest_graph = graph


def reuses_a_dead_pool(platform, real):
    with real() as graph:
        yield graph
    graph.release = lambda: setattr(platform, "capture", None)


def swallows_errors(platform, real):
    with real() as graph, suppress(Exception):
        yield graph


def stays_broken(platform, real):
    try:
        with real() as graph:
            yield graph
    except RuntimeError:
        platform.capture = None
        raise


def changes_its_mode(platform, patch):
    modes = iter([torch.inference_mode(), torch.no_grad()])
    patch.setattr(platform, "execution_mode", lambda: next(modes))


def truncates(real, x, target):
    if dropped := x.dtype == torch.float32 and {torch.bfloat16: 16, torch.float16: 13}.get(target):
        x = (x.view(torch.int32) & -(2**dropped)).view(torch.float32)
    return real(x, target)


DEVICE_FAULTS = {
    "platform/release_memory": (keeps_memory, "lowers the free memory by 0"),
    "platform/current_stream": (
        lambda platform, patch: patch.setattr(platform, "current_stream", platform.stream),
        "streams need waits",
    ),
    "platform/stream": (patched(accelerator._Stream, "wait", Stream.wait), "streams need waits"),
    "platform/event/synchronize": (
        patched(accelerator._Event, "synchronize", Event.synchronize),
        "returns before",
    ),
    "platform/event/query": (patched(accelerator._Event, "query", Event.query), "true before"),
    "platform/synchronize": (
        member("synchronize", lambda self: torch.zeros(1, device=self.device).cpu()),
        "another stream",
    ),
    "platform/capture/new-inputs": (in_capture(replays_nothing), "has changed"),
    "platform/capture/runs-nothing": (in_capture(runs_the_capture), "after its capture"),
    "platform/capture/shared-pool": (in_capture(keeps_the_latest_graph), "was released"),
    "platform/capture/made-inside": (in_capture(replays_nothing), "was made"),
    "platform/capture/release": (in_capture(reuses_a_dead_pool), "not callable"),
    "platform/capture/execution-mode": (changes_its_mode, "RNG inference tensor"),
    "platform/capture/after-an-error": (in_capture(swallows_errors), "swallows"),
    "platform/capture/after-a-sync": (in_capture(stays_broken), "not callable"),
    "torch/views": (on_device("transpose", lambda real, *call: real(*call).clone()), "into a transpose"),
    "torch/int64": (on_device("__mul__", lambda real, x, y: real(x.float(), y).long()), "values are wrong"),
    "torch/non-finite": (on_device("abs", lambda real, x: real(x).nan_to_num()), "comparing NaN"),
    "torch/rounding": (on_device("to", truncates), "float32 to"),
    "aten/cumsum/float32": (on_device("cumsum", lambda real, *call: real(*call) * 1.001), "against the CPU"),
}


@pytest.mark.parametrize("name", DEVICE_FAULTS)
def test_a_device_with_a_fault_fails_its_check(name, device, monkeypatch):
    if "streams" in device.info.defaults and any(word in name for word in ("stream", "event", "synchronize")):
        pytest.skip("copies block on this device")
    plant, detail = DEVICE_FAULTS[name]
    assert passes(device, name)
    plant(device, monkeypatch)
    with pytest.raises((Failed, RuntimeError, TypeError), match=detail):
        run(device, name)


def test_every_fixed_check_has_a_planted_fault():
    assert set(FIXED_CHECKS) <= {*HOST_FAULTS, *DEVICE_FAULTS}


@pytest.mark.parametrize("name", ["platform/capture/new-inputs", "platform/release_memory"])
def test_what_a_platform_does_not_claim_is_unsupported(name):
    with pytest.raises(Unsupported):
        run(Offering(), name)
