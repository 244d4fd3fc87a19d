"""The stand-in for torch_musa. It offers only names that the real package has."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.platforms import sim
from omnihal.platforms.sim import device_module
from omnihal.platforms.sim.graph_pools import add_graphs

_CARDS = {"2.1": "MTT S80", "2.2": "MTT S4000", "3.1": "MTT S5000"}
_FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class _Properties(NamedTuple):
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int = 1
    is_multi_gpu_board: int = 0
    is_integrated: int = 0


class _GraphContext(device_module.graph):
    def __init__(
        self, musa_graph: Any, pool: Any = None, stream: Any = None, capture_error_mode: str = "global"
    ) -> None:
        super().__init__(musa_graph, pool, stream, capture_error_mode)


def _rms_norm_refusal(
    x: Tensor, shape: object, weight: Tensor | None = None, eps: object = None
) -> str | None:
    return "needs a weight of the input's dtype" if weight is not None and weight.dtype != x.dtype else None


def _swish_glu(input: Tensor) -> Tensor:
    if input.dtype not in _FUSED_DTYPES or input.shape[-1] % 2:
        raise RuntimeError("swish_glu takes float32, float16 or bfloat16, with an even last dimension")
    gate, up = input.chunk(2, dim=-1)
    return (F.silu(gate.float()) * up).to(input.dtype)


def install(simulation: sim.Simulation) -> None:
    arch = simulation.options.choice("arch", "3.1", tuple(_CARDS))
    major, minor = map(int, arch.split("."))
    modern, name = (major, minor) >= (2, 2), f"simulated {_CARDS[arch]}"
    release = simulation.options.choice("release", "2.7", ("2.7", "2.13"))
    mudnn = SimpleNamespace(allow_tf32=True)
    rules = sim.Rules(
        graphs=modern,
        bfloat16=modern,
        host_trips="wait",
        refusals={"rms_norm": _rms_norm_refusal},
        tf32=lambda: modern and mudnn.allow_tf32,
    )
    musa = sim.install(simulation, rules)

    musa.__version__ = f"{release}+simulated"
    allocator = add_graphs(musa, "MUSAGraph", frees_pools=release == "2.13")
    end = "_musa_endAllocateToPool" if release == "2.13" else "_musa_endAllocateCurrentStreamToPool"
    musa._MUSAC = SimpleNamespace(**{end: allocator.end}, _musa_releasePool=allocator.release)
    musa.graph = _GraphContext
    musa.get_device_name = lambda device=None: name
    musa.get_device_capability = lambda device=None: (major, minor)
    musa.get_device_properties = lambda device: _Properties(name, major, minor, musa.mem_get_info()[1])
    musa.is_tf32_supported = lambda: modern
    musa.get_rng_state = lambda device="musa": device_module.get_rng_state()
    musa.set_rng_state = lambda new_state, device="musa": device_module.set_rng_state(new_state)
    if modern:
        sim.add_collective_backend("mccl")

    # What the vendor's patched torch adds.
    vars(torch.version)["musa"] = "simulated"
    vars(F)["swish_glu"] = _swish_glu
    vars(torch.backends)["mudnn"] = mudnn
