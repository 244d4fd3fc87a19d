"""The stand-ins for `torch.cuda`, in a CUDA build and in a ROCm build."""

from types import SimpleNamespace
from typing import Any

from omnihal.platforms import sim
from omnihal.platforms.sim.graph_pools import add_graphs
from omnihal.platforms.sim.installation import keep_only

STREAMS = "Event Stream current_stream default_stream set_device set_stream stream synchronize"
MEMORY = "empty_cache max_memory_allocated mem_get_info memory_allocated memory_reserved"
GRAPHS = "get_rng_state graph_pool_handle is_current_stream_capturing set_rng_state"

_NVIDIA = {"6.1": "GTX 1080", "7.5": "T4", "8.0": "A100", "9.0": "H100"}
_AMD = {
    "gfx942": ("Instinct MI300X", 9, 4),
    "gfx90a": ("Instinct MI210", 9, 0),
    "gfx1100": ("Radeon RX 7900 XTX", 11, 0),
    "gfx1030": ("Radeon RX 6800", 10, 3),
}


def install(simulation: sim.Simulation) -> None:
    arch = simulation.options.choice("arch", "9.0", tuple(_NVIDIA))
    major, minor = map(int, arch.split("."))
    _install(simulation, SimpleNamespace(name=_NVIDIA[arch], major=major, minor=minor), bfloat16=major >= 8)


def install_rocm(simulation: sim.Simulation) -> None:
    arch = simulation.options.choice("arch", "gfx942", tuple(_AMD))
    name, major, minor = _AMD[arch]
    features = ":sramecc+:xnack-" if major == 9 else ""
    card = SimpleNamespace(name=name, major=major, minor=minor, gcnArchName=arch + features)
    _install(simulation, card, bfloat16=True)


def _install(simulation: sim.Simulation, card: Any, bfloat16: bool) -> None:
    cuda = sim.install(simulation, sim.Rules(bfloat16=bfloat16))
    keep_only(cuda, f"{STREAMS} {MEMORY} {GRAPHS} is_bf16_supported")
    allocator = add_graphs(cuda, "CUDAGraph")
    cuda._bindings = SimpleNamespace(
        _cuda_endAllocateToPool=allocator.end, _cuda_releasePool=allocator.release
    )
    card.name = f"simulated {card.name}"
    cuda.get_device_name = lambda device=None: card.name
    cuda.get_device_properties = lambda device=None: card
    cuda.get_device_capability = lambda device=None: (card.major, card.minor)
    sim.add_collective_backend("simulated_nccl")  # torch keeps the real name for its own.
