"""The stand-in for `torch.mps`."""

from omnihal.platforms import sim
from omnihal.platforms.sim import device_module
from omnihal.platforms.sim.installation import keep_only


def install(simulation: sim.Simulation) -> None:
    bfloat16 = simulation.options.switch("bfloat16", True)
    mps = sim.install(simulation, sim.Rules(graphs=False, bfloat16=bfloat16))
    keep_only(mps, "empty_cache manual_seed")
    del mps.MPSGraph
    mps.synchronize = lambda: device_module.synchronize()
    mps.current_allocated_memory = lambda: device_module.memory_allocated()
    mps.driver_allocated_memory = lambda: device_module.memory_reserved()
    mps.recommended_max_memory = lambda: device_module.mem_get_info()[1]
