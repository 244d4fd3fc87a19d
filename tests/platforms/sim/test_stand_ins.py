"""A call that a stand-in accepts is one that the real module accepts, by that module's source."""

import ast
import inspect
import zipfile
from pathlib import Path

import pytest
import torch

from omnihal.platforms import Accelerator, WorkerSettings
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.simulation import real_type

WHEELS = Path(__file__).parents[3] / "reports/vendors"
FILES = ("__init__", "graphs", "memory", "npu_config", "random", "streams", "utils")


def definitions(package):
    """The functions and classes of `torch.<package>`, by name."""
    if package == "npu":
        wheel = max(WHEELS.glob("torch_npu-*.whl"), default=None)
        if wheel is None:
            pytest.skip("needs torch_npu's wheel, which the job npu-source downloads")
        folder = zipfile.Path(wheel, "torch_npu/npu/")
    else:
        folder = Path(torch.__file__).parent / package
    files = [folder / f"{name}.py" for name in FILES]
    nodes = [node for file in files if file.exists() for node in ast.parse(file.read_bytes()).body]
    return {node.name: node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def assert_fits(offered, real):
    arguments = real.args
    ordered = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    required = set(ordered[: len(ordered) - len(arguments.defaults)]) - {"self", "cls"}
    ordered = [name for name in ordered if name not in ("self", "cls")]
    ours = [each for each in inspect.signature(offered).parameters.values() if each.name != "self"]
    by_position = [each.name for each in ours if each.kind != each.KEYWORD_ONLY]
    by_name = {each.name for each in ours if each.kind != each.POSITIONAL_ONLY}
    assert by_position == ordered[: len(by_position)], real.name
    assert by_name <= {each.arg for each in (*arguments.args, *arguments.kwonlyargs)}, real.name
    assert required <= {each.name for each in ours if each.default is each.empty}, real.name


def assert_class_fits(offered, real):
    methods = {node.name: node for node in real.body if isinstance(node, ast.FunctionDef)}
    assert_fits(offered, methods["__new__"])
    for name in dir(offered):
        if not name.startswith("_") and inspect.isfunction(method := getattr(offered, name)):
            assert_fits(method, methods[name])


@pytest.fixture
def stand_in(platform):
    if not platform.info.simulated or real_type(platform.device_type) not in ("cuda", "xpu", "mps", "npu"):
        pytest.skip("needs --simulate, with --device cuda, rocm, xpu, mps or npu")
    return getattr(torch, platform.device_type)


def test_the_device_module(platform, stand_in):
    from omnihal.platforms.sim.installation import NEEDED_BY_TORCH

    real = definitions(real_type(platform.device_type))
    names = [name for name, value in vars(stand_in).items() if callable(value) and not name.startswith("_")]
    assert "synchronize" in names
    for name in set(names) - set(NEEDED_BY_TORCH):
        offered = getattr(stand_in, name)
        (assert_class_fits if inspect.isclass(offered) else assert_fits)(offered, real[name])


def test_torch_accelerator(stand_in):
    real, api = definitions("accelerator"), vars(torch.accelerator)
    answered = [name for name in real if getattr(api.get(name), "__module__", "").startswith("omnihal.")]
    assert {"current_stream", "get_memory_info", "synchronize"} <= set(answered)
    for name in answered:
        (assert_class_fits if inspect.isclass(api[name]) else assert_fits)(api[name], real[name])


def test_the_card_has_only_properties_that_torch_gives(platform, stand_in):
    if not hasattr(stand_in, "get_device_properties"):
        pytest.skip("this module describes no card")
    if torch.__version__ < "2.13":
        pytest.skip("the stand-ins follow torch 2.13")
    stubs = ast.parse((Path(torch.__file__).parent / "_C/__init__.pyi").read_bytes()).body
    name = f"_{real_type(platform.device_type).title()}DeviceProperties"
    (real,) = (node for node in stubs if getattr(node, "name", None) == name)
    fields = {node.target.id for node in real.body if isinstance(node, ast.AnnAssign)}
    assert set(vars(stand_in.get_device_properties(0))) <= fields


def test_the_platform_keeps_its_name_its_graphs_and_its_kernels(target, platform, stand_in):
    name = target["device"]
    assert (platform.info.name, platform.info.knows_memory) == (name, True)
    if target["simulate"] is True:
        assert (platform.info.graphs, platform.info.default_dtype) == (name != "mps", torch.bfloat16)
    selector = Selector(platform, Fallbacks(strict=True))
    with platform.configure_worker(0, WorkerSettings(torch.float32)):
        assert selector.choose(OPS["attention"], OPS["attention"].examples[-1]).kernel


@pytest.mark.parametrize("op", [lambda x: (x - 2) >> 1, lambda x: (x < 0).index_fill_(0, x[:2], True)])
def test_ascend_captures_the_samplers_ops_that_torch_npu_cannot(target, platform, stand_in, op):
    if target["device"] != "npu" or not platform.info.graphs:
        pytest.skip("needs --device npu, with graphs")
    with platform.execution_mode():
        x = torch.arange(4, device=platform.device)
        with pytest.raises(RuntimeError, match="no graph can hold"), Accelerator.capture(platform):
            op(x)
        with platform.capture() as graph:
            result = op(x)
        x.add_(1)
        graph.replay()
        assert torch.equal(result.cpu(), op(x.cpu()))
        graph.release()
