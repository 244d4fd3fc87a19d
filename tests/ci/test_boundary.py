import pytest

from ci.boundary import check_source
from ci.boundary.__main__ import main
from ci.boundary.violation import REMEDIES
from omnihal.models.qwen3_tts import MODEL_TYPE
from omnihal.models.text import MODEL_TYPES
from omnihal.platforms.registry import platform_names

FORBIDDEN = {
    "vendor": [
        "import triton",
        "import triton.language as tl",
        "import torch_musa",
        "import pynvml",
        "from flash_attn import flash_attn_func",
        "def late():\n    import mate",
        "import importlib\nimportlib.import_module('torch_npu')",
        "from importlib import import_module as load\nload('triton')",
        "__import__('triton')",
        "sys.modules['torch_musa']",
        "torch.cuda.synchronize()",
        "torch.musa.empty_cache()",
        "torch.backends.cudnn.benchmark = True",
        "torch.accelerator.synchronize()",
        "torch.get_device_module(name)",
        "torch.version.hip",
        "import torch.cuda",
        "import torch.backends.cudnn as tuning",
        "import torch as t\nt.backends",
        "t = torch\nu = t\nu.backends",
        "self.library = torch\nself.library.backends",
        "__import__('torch').backends",
        "from torch import cuda",
        "from torch import backends as b",
        "from torch.cuda import Stream",
        "from torch import *",
        "getattr(torch, 'backends')",
        "hasattr(torch, 'musa')",
        "x.cuda()",
        "getattr(x, 'cuda')()",
        "from omnihal.platforms.devices.cuda import CudaPlatform",
        "from ..platforms.devices import musa",
    ],
    "device-type": [
        "x.device.type",
        "self._device.type",
        "getattr(x.device, 'type')",
        "where = x.device\nwhere.type",
        "where, n = x.device, 1\nwhere.type",
        "def f(where: torch.device | None):\n    return where.type",
        "torch.device(name).type",
        "x.is_cuda",
        "x.is_cpu",
        "platform.device_type",
    ],
    "platform-name": [
        *(f"name == {name!r}" for name in platform_names()),
        "'cuda' != name",
        "name in ('auto', 'musa')",
        "str(x.device) == 'cuda:0'",
        "x.device == torch.device('cpu')",
        "name.startswith('cuda')",
        "FAST = frozenset({'cuda'})\nname in FAST",
        "match name:\n    case 'sim':\n        pass",
        "platform.info.name == wanted",
        "name = platform.info.name\nname in wanted",
        "sizes[info.name]",
        "sizes.get(info.name)",
        "x.to('cuda')",
        "torch.zeros(1, device=f'cuda:{index}')",
    ],
    "pinning": [
        "torch.empty(1, pin_memory=True)",
        "x.pin_memory()",
        "x.is_pinned()",
        "torch.empty(1, **{'pin_memory': True})",
    ],
    "stream": [
        "x.to(device, non_blocking=True)",
        "x.copy_(y, non_blocking=flag)",
        "x.record_stream(stream)",
        "torch.Stream()",
        "from torch import Event",
    ],
    "graph": [
        "with self._platform.capture() as graph:\n    pass",
        "anything.capture()",
        "begin = platform.capture",
        "graph.capture_begin()",
    ],
    "grad-mode": [
        "with torch.no_grad():\n    pass",
        "@torch.inference_mode()\ndef f():\n    pass",
        "torch.set_grad_enabled(False)",
        "torch.is_inference_mode_enabled()",
        "from torch import enable_grad",
        "from torch.autograd.grad_mode import no_grad",
    ],
    "float64": [
        "torch.zeros(1, dtype=torch.float64)",
        "x.to(torch.double)",
        "x.double()",
        "from torch import float64",
        "getattr(torch, 'float64')",
        "torch.arange(4, dtype=float)",
        "x.to(float)",
    ],
}

ALLOWED = [
    "torch.arange(4, device='cpu').to(platform.device)",
    "x.cpu().float()",
    "x.type(torch.float32)",
    "field.type",
    "device == 'auto'",
    "message = f'{platform.info.name} has no cuda graphs'",
    "import numpy as np\nnp.zeros(1, dtype=np.float64), np.double, np.zeros(1, dtype=float)",
    "import threading\nthreading.Event()",
    "self._graphs.capture(name, work)",
    "platform.current_stream().record(platform.event())",
    "from omnihal.platforms.simulation import Options",
    "node = node.next\nnode = node.previous\nnode.value",
    "# torch.cuda is for platforms/",
]


def rules(path, code):
    return {violation.rule for violation in check_source(path, f"import torch\n{code}")}


@pytest.mark.parametrize(("rule", "code"), [(rule, code) for rule in FORBIDDEN for code in FORBIDDEN[rule]])
def test_hardware_is_known_only_in_platforms(rule, code):
    for layer in ("runtime", "models", "omnihal/cli"):
        assert rule in rules(f"{layer}/new.py", code)
    assert rules("platforms/new.py", code) == set()


def test_each_rule_has_a_planted_case():
    assert {*FORBIDDEN, "model-name"} == set(REMEDIES)


@pytest.mark.parametrize("code", ALLOWED)
def test_portable_code_passes(code):
    assert rules("runtime/new.py", code) == set()


def test_the_graph_registry_may_capture_and_nothing_more():
    assert rules("runtime/execution/graph_registry.py", "self._platform.capture()") == set()
    assert rules("runtime/execution/graph_registry.py", "torch.no_grad()") == {"grad-mode"}
    assert rules("models/graph_registry.py", "self._platform.capture()") == {"graph"}


@pytest.mark.parametrize(
    "code",
    [
        *(f"kind = {kind!r}" for kind in (*MODEL_TYPES, MODEL_TYPE)),
        "def enable_tts_graph(): ...",
        "class TTSStage: ...",
        "talker_graphs = True",
        "# SmolLM2 needs this",
    ],
)
def test_the_lower_layers_name_no_model(code):
    assert rules("platforms/new.py", code) == rules("runtime/new.py", code) == {"model-name"}
    assert rules("models/new.py", code) == rules("omnihal/new.py", code) == set()


def test_a_file_is_not_named_for_a_model():
    assert rules("runtime/llama.py", "watts = 1") == {"model-name"}
    assert rules("runtime/power.py", "watts = 1") == set()


def test_the_command_reports_each_place_once(tmp_path, capsys):
    for folder in ("omnihal", "platforms", "models/new"):
        (tmp_path / folder).mkdir(parents=True)
    for layer in ("platforms", "models"):
        (tmp_path / "omnihal" / layer).symlink_to(f"../{layer}")
    (tmp_path / "platforms/new.py").write_text("import triton\n")
    assert main(tmp_path) == 0
    (tmp_path / "models/new/layer.py").write_text("import torch\ntorch.cuda.synchronize()\n")
    assert main(tmp_path) == 1
    places = [line.split(" ")[0] for line in capsys.readouterr().out.splitlines() if "[" in line]
    assert places == ["models/new/layer.py:2:"]


def test_a_folder_with_no_source_does_not_pass(tmp_path):
    assert main(tmp_path) == 1
