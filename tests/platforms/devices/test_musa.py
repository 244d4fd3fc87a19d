"""The MUSA platform, over the stand-in for torch_musa."""

import inspect
import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from omnihal.platforms import WorkerSettings, open_platform
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.selection import Selector

API = Path(__file__).resolve().parents[4] / "shared" / "reference" / "musa-api.json"

CHOICES = """
    from omnihal.platforms.fallbacks import Fallbacks
    from omnihal.platforms.ops import OPS
    from omnihal.platforms.ops.selection import Selector

    def show_choices(platform, name):
        op, fallbacks = OPS[name], Fallbacks()
        selector = Selector(platform, fallbacks)
        with platform.execution_mode():
            specs = [op.examples[-1]._replace(dtype=dtype) for dtype in platform.info.dtypes]
            print(name, [selector.choose(op, spec).provider for spec in specs])
        print([fallback.subject for fallback in fallbacks.all()])
"""


@pytest.fixture
def musa(platform, simulated):
    if platform.device_type != "musa":
        pytest.skip("needs --device musa --simulate")
    return simulated


def test_without_torch_musa_the_error_says_what_to_install():
    if find_spec("torch_musa"):
        pytest.skip("torch_musa, or its stand-in, is here")
    with pytest.raises(DeviceUnavailable, match=r"torch_musa is not installed; install it .* patched torch"):
        open_platform("musa")


def test_the_newest_architecture_has_graphs_bfloat16_and_fused_kernels(children):
    script = """
    platform = open_platform("musa", simulate=True)
    info = platform.info
    print(type(platform).__name__, info.simulated, info.graphs, info.default_dtype, info.collective_backend)
    for name in ("rms_norm", "swiglu", "attention"):
        show_choices(platform, name)
    """
    assert children.run(CHOICES + script) == [
        "MusaPlatform True True torch.bfloat16 mccl",
        "rms_norm ['torch_musa', 'torch_musa', 'torch_musa']",
        "[]",
        "swiglu ['torch_musa', 'torch_musa', 'torch_musa']",
        "[]",
        "attention ['reference', 'torch_musa flash', 'torch_musa flash']",
        "[]",
    ]


def test_where_float32_rms_norm_is_refused_that_dtype_alone_falls_back(children):
    script = """
    show_choices(open_platform("musa", simulate="float32_rms_norm=off"), "rms_norm")
    """
    assert children.run(CHOICES + script) == [
        "rms_norm ['reference', 'torch_musa', 'torch_musa']",
        "['torch_musa rms_norm in float32']",
    ]


def test_the_oldest_architecture_has_no_graphs_bfloat16_flash_or_mccl(children):
    script = """
    from omnihal.platforms.sim import Violation

    platform = open_platform("musa", simulate="arch=2.1")
    info = platform.info
    print(info.graphs, info.dtypes, info.default_dtype, info.collective_backend)
    show_choices(platform, "attention")
    x = torch.ones(2).to("musa", torch.bfloat16)
    for attempt in (lambda: x + x, lambda: platform.capture().__enter__()):
        try:
            attempt()
        except Violation as error:
            print(error.rule.value)
    """
    assert children.run(CHOICES + script) == [
        "False (torch.float32, torch.float16) torch.float32 gloo",
        "attention ['reference', 'reference']",
        "[]",
        "unsupported dtype",
        "capture protocol",
    ]


def test_mccl_carries_collectives_between_two_processes(children):
    script = """
    import os
    import torch.distributed as dist

    rank, platform = int(sys.argv[1]), open_platform("musa", simulate=True)
    store = f"file://{os.getcwd()}/store"
    dist.init_process_group(platform.info.collective_backend, init_method=store, rank=rank, world_size=2)
    with platform.execution_mode():
        x = torch.full((2,), rank + 1.0, device=platform.device)
        parts, joined = [torch.empty_like(x) for _ in range(2)], x.new_empty(4)
        dist.all_gather(parts, x)
        dist.all_gather_into_tensor(joined, x)
        with platform.capture() as graph:
            total = x * 10
            dist.all_reduce(total)
        graph.replay()
        first = total.tolist()
        dist.broadcast(x, 1)
        graph.replay()
        dist.barrier()
        gathered = torch.cat(parts).tolist() == joined.tolist() == [1, 1, 2, 2]
        print(dist.get_backend(), gathered, first, total.tolist())
    dist.destroy_process_group()
    """
    assert children.run(script, copies=2) == ["mccl True [30.0, 30.0] [40.0, 40.0]"] * 2


def test_float32_products_are_tf32_by_default_and_true_in_a_worker_of_any_dtype(children):
    script = """
    platform = open_platform("musa", simulate=True)
    x = torch.full((1, 1), 1 + 2**-12).to(platform.device)

    def exact():
        with platform.capture() as graph:
            replayed = x @ x
        graph.replay()
        return [product.item() > 1 for product in (x @ x, replayed)]

    for dtype in platform.info.dtypes:
        with platform.configure_worker(0, WorkerSettings(dtype)):
            print(exact())
    print(exact())
    """
    assert children.run(script) == ["[True, True]"] * 3 + ["[False, False]"]


@pytest.mark.parametrize(("release", "pools_kept"), [("2.7", 1), ("2.13", 0)])
def test_neither_a_failed_capture_nor_sleep_leaves_a_pool_that_could_go(children, release, pools_kept):
    script = f"""
    import gc
    from contextlib import suppress
    from omnihal.platforms.sim import Violation
    from omnihal.platforms.sim.graph_pools import POOL_BYTES

    platform = open_platform("musa", simulate="release={release}")
    with platform.execution_mode():
        x = torch.ones(1, device=platform.device)
        for _ in range(3):
            with suppress(Violation), platform.capture():
                (x + 1).item()
            with platform.capture() as graph:
                x.copy_(x + 1)
            with suppress(Violation), platform.capture():
                (x + 1).item()
            graph.replay()
            graph.release()
            gc.collect()
            platform.release_memory()
            print(x.item(), torch.musa.memory_reserved() // POOL_BYTES)
    """
    assert children.run(script) == [f"{value} {pools_kept}" for value in (2.0, 3.0, 4.0)]


def test_all_captures_share_one_pool_though_each_is_released(platform, musa, new_graph, monkeypatch):
    if not musa.__version__.startswith("2.7"):
        pytest.skip("this release frees a pool with its last graph")
    handles, make = [], musa.graph_pool_handle
    monkeypatch.setattr(musa, "graph_pool_handle", lambda: handles.append(make()) or handles[-1])
    for _ in range(3):
        with platform.capture() as graph:
            torch.ones(1, device=platform.device)
        graph.release()
    assert len(handles) == 1


def test_mate_and_triton_are_candidates_that_the_simulator_passes_over(platform, musa):
    op = OPS["paged_attention"]
    with platform.configure_worker(0, WorkerSettings(torch.float16)):
        choice = Selector(platform, Fallbacks(strict=True)).choose(
            op, op.examples[0]._replace(dtype=torch.float16)
        )
    assert choice.kernel is None
    assert [reason.split(":")[0].split()[0] for reason in choice.passed_over] == ["mate", "triton"]


def test_fused_rms_norm_needs_a_weight_of_the_inputs_dtype(platform, musa, breaks):
    x = torch.ones(2, 4, device=platform.device)
    with breaks("refused op", "weight"):
        torch.nn.functional.rms_norm(x.half(), (4,), x[0], 1e-6)


def test_the_stand_in_lacks_what_torch_musa_lacks(musa):
    for name in ("CUDAGraph", "init", "set_sync_debug_mode", "nvtx", "host_memory_stats", "utilization"):
        assert not hasattr(musa, name)
    for name in ("register_generator_state", "instantiate"):
        assert not hasattr(musa.MUSAGraph, name)
    assert not hasattr(musa.Stream(), "cuda_stream")
    assert not hasattr(musa.get_device_properties(0), "uuid")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        {"name": p.name, "kind": p.kind.name} | ({} if p.default is p.empty else {"default": repr(p.default)})
        for p in parameters
        if p.name != "self"
    ]


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_stand_in_has_torch_musas_signatures(musa):
    if not API.exists():
        pytest.skip("the list of torch_musa's signatures is not beside this checkout")
    api = json.loads(API.read_text())
    for name in public(vars(musa)) - set(api["attributes"]):
        offered = getattr(musa, name)
        if name in api["functions"]:
            assert signature(offered) == api["functions"][name]["params"], name
            continue
        real = api["classes"][name]
        assert signature(offered) == [p for p in real["params"] if p["kind"] != "VAR_KEYWORD"], name
        for method in public(vars(offered)):
            assert signature(getattr(offered, method)) == real["methods"][method], f"{name}.{method}"
    assert set(musa.get_device_properties(0)._fields) == set(api["device_properties"])
