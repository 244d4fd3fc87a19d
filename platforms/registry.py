"""Finds platforms, built-in and installed, and opens the one that a device name means."""

import functools
import importlib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec

import torch

from omnihal.platforms import first_use, presence, simulation
from omnihal.platforms.errors import DeviceUnavailable, describe
from omnihal.platforms.fallbacks import warn_once
from omnihal.platforms.interface import Platform, Probe

INTERFACE_VERSION = 1
ENTRY_POINT_GROUP = "omnihal.platforms"
_ALWAYS_SIMULATED = "sim"
_GENERIC = "generic"


@dataclass(frozen=True)
class Plugin:
    """What an entry point in the `omnihal.platforms` group refers to. The entry's name is the device's."""

    platform: type[Platform]
    interface: int
    """The version of the Platform interface that the plugin is written for."""
    priority: int | None = 50
    """`auto` takes the usable platform with the highest. The CPU has 0 and CUDA 100; None is never taken."""
    stand_in: str | None = None
    """`module:function` that imitates the vendor's package under `simulate`. It takes a `sim.Simulation`."""
    proven: bool = False
    """It has run on its hardware, so `auto` takes it without first comparing it with the CPU."""


# Named here as well as found by import, so that they work from a checkout that is not installed.
BUILT_IN_NAMES = ("cpu", "cuda", "rocm", "musa", "xpu", "mps", "npu", _GENERIC, "sim", "interpreter")
RESERVED_NAMES = ("cpu", "cuda", "musa", "sim", "interpreter")
"""An installed plugin takes the place of any other built-in platform that has its name."""


def built_in_plugin(name: str) -> Plugin:
    """omnihal's own platform of that name, for an installed one to extend."""
    if name not in BUILT_IN_NAMES:
        raise DeviceUnavailable(f"{name!r} is not built in; choose from: {', '.join(BUILT_IN_NAMES)}")
    return importlib.import_module(f"omnihal.platforms.devices.{name}").PLUGIN


def _loaders() -> dict[str, Callable[[], object]]:
    installed: dict[str, Callable[[], object]] = {}
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        if (name := entry.name.lower()) not in RESERVED_NAMES:  # As `parse_device` gives it.
            installed.setdefault(name, entry.load)
    return {**{name: functools.partial(built_in_plugin, name) for name in BUILT_IN_NAMES}, **installed}


def _backend_with_no_plugin(name: str) -> Plugin | None:
    """The generic platform, for a device that torch knows, or will once `torch_<name>` is imported."""
    try:
        torch.device(name)
        package = None
    except RuntimeError:
        package = f"torch_{name}"
        if find_spec(package) is None:
            return None
    generic = built_in_plugin(_GENERIC)
    return replace(generic, platform=_with_device_type(generic.platform, name, package=package))


def platform_names() -> list[str]:
    return list(_loaders())


def find_plugin(name: str) -> Plugin:
    loaders = _loaders()
    if name not in loaders:
        if backend := _backend_with_no_plugin(name):
            return backend
        raise DeviceUnavailable(f"unknown device {name!r}; choose from: auto, {', '.join(loaders)}")
    try:
        plugin = loaders[name]()
    except (Exception, SystemExit) as error:
        raise DeviceUnavailable(f"the {name} plugin does not load: {describe(error)}") from error
    if not isinstance(plugin, Plugin):
        raise DeviceUnavailable(f"the {name} entry point must refer to an omnihal.platforms.Plugin")
    if plugin.interface != INTERFACE_VERSION:
        raise DeviceUnavailable(
            f"the {name} plugin is written for interface {plugin.interface}, "
            f"and this omnihal has interface {INTERFACE_VERSION}; upgrade the older of the two"
        )
    return plugin


def _simulated(platform: type[Platform]) -> type[Platform]:
    """The same code, over the simulator's device."""
    return _with_device_type(platform, simulation.simulated_type(platform.device_type))


def _with_device_type(platform: type[Platform], device_type: str, **more: object) -> type[Platform]:
    if device_type == platform.device_type:
        return platform
    return type(platform.__name__, (platform,), {"device_type": device_type, **more})


def probe(name: str, simulate: bool | str = False) -> Probe:
    """Never raises, so that a broken plugin cannot hide the others. Installs no simulator.

    A stand-in counts as the device only with `simulate`.
    """
    try:
        platform = find_plugin(name).platform
        if simulate or name == _ALWAYS_SIMULATED:
            reason = simulation.obstacle(platform.device_type)
            platform = _simulated(platform)
            if simulation.simulated_device() != platform.device_type:
                return Probe(reason is None, reason or "")
        elif simulation.simulated_device() == platform.device_type:
            return Probe(False, "this process only simulates it; pass simulate, or start a new process")
        return platform.probe()
    except Exception as error:
        return Probe(False, describe(error))


def best_platform() -> str:
    """Says so when it passes over an accelerator that the machine has, or that someone has installed."""
    plugins = {}
    for name in platform_names():
        try:
            plugins[name] = find_plugin(name)
        except DeviceUnavailable as error:
            warn_once(str(error))
    accelerator = presence.accelerator_type()
    owners = [name for name, plugin in plugins.items() if plugin.platform.device_type == accelerator]
    if owners:  # Their verdict on the device stands.
        plugins.pop(_GENERIC, None)
    unusable: dict[str, str] = {}
    ranked = {name: plugin.priority for name, plugin in plugins.items() if plugin.priority is not None}
    for name in sorted(ranked, key=lambda name: -ranked[name]):
        plugin, verdict = plugins[name], probe(name)
        if not verdict.usable:
            unusable[name] = verdict.reason
            if presence.is_installed(plugin.platform):
                warn_once(f"auto passes over {name}: {verdict.reason}")
        elif not plugin.proven and (failure := first_use.failure(name, plugin.platform)):
            warn_once(f"auto passes over {name}: {failure}")
        else:
            if name == "cpu":
                _report_idle_hardware(unusable, [owner for owner in owners if owner not in ranked])
            return name
    raise DeviceUnavailable("no platform is usable; omnihal platforms says why")


def _report_idle_hardware(unusable: dict[str, str], never_taken: list[str]) -> None:
    for name, reason in unusable.items():
        if presence.has_driver(name):
            warn_once(f"auto passes over {name}: {reason}")
    for name in never_taken:
        if name != _ALWAYS_SIMULATED and probe(name).usable:
            warn_once(f"auto passes over {name}, whose plugin must be asked for; use --device {name}")


def platform_of(device: torch.device) -> Platform:
    """A platform for tensors that are on a device already. CUDA and ROCm have one device type."""
    index = device.index or 0
    if simulation.simulated_device() == device.type:
        return _simulated(find_plugin(simulation.simulated_platform() or device.type).platform)(index)
    for name in platform_names():
        with suppress(DeviceUnavailable):
            if (platform := find_plugin(name).platform).device_type == device.type and probe(name).usable:
                return platform(index)
    return find_plugin(device.type).platform(index)


def parse_device(device: str) -> tuple[str, int]:
    """Splits `cuda:1` into its name and index."""
    match = re.fullmatch(r"([A-Za-z][\w-]*)(?::([0-9]{1,2}))?", device)
    if not match:
        raise DeviceUnavailable(f"unknown device {device!r}; write a name such as cpu, cuda or cuda:1")
    return match[1].lower(), int(match[2] or 0)


def _wanted_simulation(name: str, simulate: bool | str) -> simulation.Simulation | None:
    if not simulate and name != _ALWAYS_SIMULATED:
        return None
    if name == "auto":
        raise DeviceUnavailable("cannot simulate auto; name the device, such as sim, rocm or a plugin's")
    platform = find_plugin(name).platform
    if reason := simulation.obstacle(platform.device_type):
        raise DeviceUnavailable(f"cannot simulate {name}: {reason}")
    package, options = getattr(platform, "package", None), simulation.Options(simulate)
    return simulation.Simulation(_simulated(platform).device_type, package, options, name)


def needs_own_process(device: str, simulate: bool | str) -> bool:
    """Whether the request needs the simulator, and something else holds this process's slot for it.

    Start that process with `child_environment`.
    """
    wanted = _wanted_simulation(parse_device(device)[0], simulate)
    return wanted is not None and simulation.conflict(wanted) is not None


def child_environment(device: str, simulate: bool | str) -> dict[str, str]:
    """The variables to add for a new process that will open this device."""
    if simulate or parse_device(device)[0] == _ALWAYS_SIMULATED:
        return {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}  # A vendor's backend would take the one slot.
    return {}


def check_device(device: str, simulate: bool | str) -> None:
    """Raises what `open_platform` would for an unknown or absent device, without initialising any."""
    name = parse_device(device)[0]
    if _wanted_simulation(name, simulate) is None and name != "auto":
        find_plugin(name)
        _require_usable(name, simulate)


def _require_usable(name: str, simulate: bool | str) -> None:
    verdict = probe(name, simulate)
    if not verdict.usable:
        raise DeviceUnavailable(f"{name} is not usable: {verdict.reason}")


def open_platform(
    device: str = "auto", simulate: bool | str = False, *, rank: int = 0, ranks: int = 1
) -> Platform:
    """The platform for a device name. A named device that is absent is an error.

    `simulate` runs it over the simulator. A string also sets options: `"arch=2.1,memory=2GiB"`.
    Several `ranks` take the devices from the named one on, or share the CPU.
    """
    name, index = parse_device(device)
    wanted = _wanted_simulation(name, simulate)
    if name == "auto":
        name = best_platform()
    plugin = find_plugin(name)
    platform = plugin.platform
    if wanted is not None:
        simulation.start(wanted, plugin.stand_in)
        platform = _simulated(platform)
    _require_usable(name, simulate)
    if wanted is not None or platform.device_type == "cpu":  # Each process simulates its own.
        rank, ranks = 0, 1
    count = platform(0).info.device_count if index + ranks > 1 else 1
    if index >= count:
        raise DeviceUnavailable(f"there is no {name}:{index}; this machine has {count}, numbered from 0")
    if index + ranks > count:
        raise DeviceUnavailable(
            f"{ranks} ranks need {name}:{index} to {name}:{index + ranks - 1}, and this machine has {count}, "
            "numbered from 0; use fewer ranks, or several machines"
        )
    return platform(index + rank)
