"""The stand-in for torch_npu, and for its `torch.npu`."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.platforms import sim
from omnihal.platforms.sim.device_module import is_current_stream_capturing
from omnihal.platforms.sim.graph_pools import add_graphs
from omnihal.platforms.sim.installation import keep_only
from omnihal.platforms.sim.torch_cuda import GRAPHS, MEMORY, STREAMS


def _rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-06) -> tuple[Tensor, Tensor]:
    scale = (self.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (self.float() * scale * gamma.float()).to(self.dtype), scale


def _swiglu(self: Tensor, dim: int = -1) -> Tensor:
    gate, up = self.float().chunk(2, dim)
    return (F.silu(gate) * up).to(self.dtype)


def _fusion_attention(*args: object, **kwargs: object) -> None:
    raise NotImplementedError("the stand-in has npu_fusion_attention only so that transformers imports")


def _through_the_host(*args: object, **kwargs: object) -> str | None:
    return "it goes through the host, which no graph can hold" if is_current_stream_capturing() else None


def install(simulation: sim.Simulation) -> None:
    card = simulation.options.choice("card", "910B", ("910B", "310P"))
    modern = card == "910B"
    matmul, compiling = SimpleNamespace(allow_hf32=False), SimpleNamespace(jit=not modern)
    refusals = dict.fromkeys(("__rshift__", "index_fill_"), _through_the_host)
    rules = sim.Rules(graphs=modern, bfloat16=modern, refusals=refusals, tf32=lambda: matmul.allow_hf32)
    npu = sim.install(simulation, rules)
    keep_only(npu, f"{STREAMS} {MEMORY} {GRAPHS}")
    allocator = add_graphs(npu, "NPUGraph")
    npu.matmul, npu.conv = matmul, SimpleNamespace(allow_hf32=True)
    npu.get_device_name = lambda device_name=None: f"simulated Ascend{card}"
    npu.is_bf16_supported = lambda including_emulation=False: modern
    npu.is_jit_compile_false = lambda: not compiling.jit
    npu.set_compile_mode = lambda jit_compile=False: setattr(compiling, "jit", jit_compile)
    sim.add_collective_backend("hccl")

    package = sys.modules["torch_npu"] = ModuleType("torch_npu")
    vars(package).update(
        __spec__=ModuleSpec("torch_npu", None),
        __path__=[],
        __version__=f"{torch.__version__.partition('+')[0]}+simulated",
        _C=SimpleNamespace(_npu_endAllocateToPool=allocator.end, _npu_releasePool=allocator.release),
        npu=npu,
        npu_fusion_attention=_fusion_attention,
        npu_rms_norm=_rms_norm,
        npu_swiglu=_swiglu,
    )
