"""The stand-in for `torch.xpu`."""

from types import SimpleNamespace
from typing import Any

from omnihal.platforms import sim
from omnihal.platforms.sim import device_module, streams
from omnihal.platforms.sim.graph import Graph, PoolHandle
from omnihal.platforms.sim.installation import keep_only
from omnihal.platforms.sim.torch_cuda import GRAPHS, MEMORY, STREAMS


class XPUGraph(Graph):
    def capture_begin(self, pool: PoolHandle | None = None) -> None:  # type: ignore[override]
        super().capture_begin(pool, "thread_local")  # Only the recording queue refuses work.


class Event(streams.Event):
    def __init__(self, enable_timing: bool = False) -> None:
        super().__init__(enable_timing)


def _no_free_memory(device: Any = None) -> tuple[int, int]:
    raise RuntimeError("the device has no figure for its free memory")


def install(simulation: sim.Simulation) -> None:
    integrated = simulation.options.switch("integrated", False)
    xpu = sim.install(simulation, sim.Rules())
    keep_only(xpu, f"{STREAMS.replace('default_stream', '')} {MEMORY} {GRAPHS} is_bf16_supported")
    card = SimpleNamespace(
        name="simulated Intel Graphics" if integrated else "simulated Arc B580",
        driver_version="simulated",
        total_memory=device_module.mem_get_info()[1],
        has_bfloat16_conversions=not integrated,
        has_subgroup_matrix_multiply_accumulate=not integrated,
        is_integrated_gpu=integrated,
    )
    xpu.Event, xpu.XPUGraph = Event, XPUGraph
    xpu.get_device_name = lambda device=None: card.name
    xpu.get_device_properties = lambda device=None: card
    if integrated:
        xpu.mem_get_info = _no_free_memory
    sim.add_collective_backend("simulated_xccl")
