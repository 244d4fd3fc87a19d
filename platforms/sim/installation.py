"""Installs the simulator under a device name, for the life of the process."""

import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from omnihal.platforms.sim import device_module, private
from omnihal.platforms.sim.accelerator_api import patch_accelerator
from omnihal.platforms.sim.dispatch import register_kernels
from omnihal.platforms.sim.graph import Graph
from omnihal.platforms.sim.patches import patch_torch
from omnihal.platforms.sim.rules import Rules
from omnihal.platforms.sim.state import state
from omnihal.platforms.simulation import Simulation, mark_running, real_type

NEEDED_BY_TORCH = (
    "current_device",
    "device_count",
    "get_amp_supported_dtype",
    "is_available",
    "is_initialized",
    "manual_seed_all",
)
"""torch calls these on any outside backend, so a stand-in has them even where the real module does not."""
_OPTIONAL = {"streams": ("Stream", "Event"), "memory_figures": ("mem_get_info",)}
"""What a switch takes away from the generic stand-in."""


def install(simulation: Simulation, rules: Rules | None = None) -> Any:
    """Gives the new `torch.<device type>`, which is also the vendor's package, for a stand-in to add to.

    Options that the caller has not read by now, and that are not the simulator's own, are errors.
    """
    name, options = simulation.device_type, simulation.options
    module = _device_module(simulation.package or f"torch.{name}")
    has_graph_class = rules is not None or options.switch("graphs", True)
    if has_graph_class:
        setattr(module, f"{real_type(name).upper()}Graph", Graph)
    for feature, names in _OPTIONAL.items():
        if rules is None and not options.switch(feature, True):
            for absent in names:
                delattr(module, absent)
    rules = (rules or Rules(bfloat16=options.switch("bfloat16", True))).switched_by(options)
    options.reject_unknown()

    state.rules = rules if rules.float32_rms_norm else _without_float32_rms_norm(rules)
    private.take_slot(name, module)
    mark_running(simulation)
    state.device = torch.device(name, 0)
    register_kernels()
    patch_torch()
    patch_accelerator(module, has_graph_class)
    if simulation.package:
        sys.modules[simulation.package] = module
    return module


def keep_only(module: ModuleType, names: str) -> None:
    """Deletes the public names that are neither given nor needed by torch."""
    for name in set(device_module.__all__) - {*names.split(), *NEEDED_BY_TORCH}:
        delattr(module, name)


def _device_module(name: str) -> ModuleType:
    module = ModuleType(name)
    module.__spec__ = ModuleSpec(name, None)
    module.__path__ = []  # A real package of this name on disk must not supply submodules.
    vars(module).update({name: getattr(device_module, name) for name in device_module.__all__})
    vars(module)["__version__"] = "simulated"
    private.add_hooks(module)
    return module


def _without_float32_rms_norm(rules: Rules) -> Rules:
    other = rules.refusals.get("rms_norm")

    def refusal(x: Tensor, *args: object, **kwargs: object) -> str | None:
        if x.dtype == torch.float32:
            return "has no fused float32 kernel"
        return other(x, *args, **kwargs) if other else None

    return replace(rules, refusals={**rules.refusals, "rms_norm": refusal})
