"""Finds platforms, built-in and installed, and opens the one that a device name means."""

import importlib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec

from omnihal.platforms import simulation
from omnihal.platforms.errors import DeviceUnavailable, describe
from omnihal.platforms.fallbacks import warn_once
from omnihal.platforms.interface import Platform, Probe

INTERFACE_VERSION = 1
ENTRY_POINT_GROUP = "omnihal.platforms"
_ALWAYS_SIMULATED = "sim"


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


# Named here as well as found by import, so that they work from a checkout that is not installed.
_BUILT_IN = {
    "cpu": "omnihal.platforms.cpu",
    "cuda": "omnihal.platforms.cuda",
    "musa": "omnihal.platforms.musa",
    "sim": "omnihal.platforms.sim_platform",
    "interpreter": "omnihal.platforms.interpreter",
}
BUILT_IN_NAMES = tuple(_BUILT_IN)


def _built_in(module: str) -> Callable[[], object]:
    return lambda: importlib.import_module(module).PLUGIN


def _loaders() -> dict[str, Callable[[], object]]:
    loaders = {name: _built_in(module) for name, module in _BUILT_IN.items()}
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        loaders.setdefault(entry.name.lower(), entry.load)  # As `parse_device` gives it.
    return loaders


def platform_names() -> list[str]:
    return list(_loaders())


def find_plugin(name: str) -> Plugin:
    loaders = _loaders()
    if name not in loaders:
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


def probe(name: str, simulate: bool | str = False) -> Probe:
    """Never raises, so that a broken plugin cannot hide the others. Installs no simulator.

    A stand-in counts as the device only with `simulate`.
    """
    try:
        platform = find_plugin(name).platform
        if simulate or name == _ALWAYS_SIMULATED:
            if simulation.simulated_device() != platform.device_type:
                reason = simulation.obstacle(platform.device_type)
                return Probe(reason is None, reason or "")
        elif simulation.simulated_device() == platform.device_type:
            return Probe(False, "this process only simulates it; pass simulate, or start a new process")
        return platform.probe()
    except Exception as error:
        return Probe(False, describe(error))


def best_platform() -> str:
    """Says so when it passes over a platform that someone has installed, and so expects to get."""
    ranked = []
    for name in platform_names():
        try:
            plugin = find_plugin(name)
        except DeviceUnavailable as error:
            warn_once(str(error))
            continue
        if plugin.priority is not None:
            ranked.append((plugin.priority, name, plugin.platform))
    for _, name, platform in sorted(ranked, key=lambda entry: -entry[0]):
        verdict = probe(name)
        if verdict.usable:
            return name
        if _has_its_package(platform):
            warn_once(f"auto passes over {name}: {verdict.reason}")
    raise DeviceUnavailable("no platform is usable; omnihal platforms says why")


def _has_its_package(platform: type[Platform]) -> bool:
    """The real one, and not a stand-in."""
    package = getattr(platform, "package", None)
    if package and simulation.simulated_device() != platform.device_type:
        with suppress(Exception):  # For a dotted name, it imports the parent.
            return find_spec(package) is not None
    return False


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
        raise DeviceUnavailable("cannot simulate auto; name the device: sim, musa or a plugin's")
    # torch's own devices may have no plugin, and "unknown device" would hide the real obstacle.
    platform = find_plugin(name).platform if name in _loaders() or not simulation.obstacle(name) else None
    device_type = platform.device_type if platform else name
    if reason := simulation.obstacle(device_type):
        raise DeviceUnavailable(f"cannot simulate {name}: {reason}")
    return simulation.Simulation(
        device_type, getattr(platform, "package", None), simulation.Options(simulate)
    )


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
    if wanted is not None:
        simulation.start(wanted, plugin.stand_in)
    _require_usable(name, simulate)
    if wanted is not None or plugin.platform.device_type == "cpu":  # Each process simulates its own.
        rank, ranks = 0, 1
    count = plugin.platform(0).info.device_count if index + ranks > 1 else 1
    if index >= count:
        raise DeviceUnavailable(f"there is no {name}:{index}; this machine has {count}, numbered from 0")
    if index + ranks > count:
        raise DeviceUnavailable(
            f"{ranks} ranks need {name}:{index} to {name}:{index + ranks - 1}, and this machine has {count}, "
            "numbered from 0; lower tensor_parallel or cfg_parallel"
        )
    return plugin.platform(index + rank)
