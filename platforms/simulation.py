"""Which device this process simulates, and with what options. Asking imports none of the simulator."""

import importlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from omnihal.platforms.errors import DeviceUnavailable, Error, describe

T = TypeVar("T")

GENERIC_STAND_IN = "omnihal.platforms.sim:install"
_FREE_SLOT = "privateuseone"
_RENAMED = "simulated_"


class Options:
    """The `name=value` pairs of `simulate`. Reading an option is what makes its name known."""

    def __init__(self, simulate: bool | str) -> None:
        self._given: dict[str, str] = {}
        self._known: dict[str, tuple[str, Callable[[str], object]]] = {}
        for pair in simulate.split(",") if isinstance(simulate, str) else ():
            name, _, value = pair.partition("=")
            if pair.strip():
                self._given[name.strip()] = value.strip()

    def read(self, name: str, default: str, parse: Callable[[str], T]) -> T:
        """`parse` raises a ValueError that says what to write instead."""
        self._known[name] = (default, parse)
        value = self._given.get(name, default)
        try:
            return parse(value)
        except ValueError as error:
            raise DeviceUnavailable(f"the simulator's {name} cannot be {value!r}; {error}") from None

    def choice(self, name: str, default: str, choices: Sequence[str]) -> str:
        def parse(value: str) -> str:
            if value not in choices:
                raise ValueError(f"choose from: {', '.join(choices)}")
            return value

        return self.read(name, default, parse)

    def switch(self, name: str, default: bool) -> bool:
        return self.choice(name, "on" if default else "off", ("on", "off")) == "on"

    def reject_unknown(self) -> None:
        for name in self._given:
            if name not in self._known:
                known = ", ".join(sorted(self._known))
                raise DeviceUnavailable(f"unknown simulator option {name!r}; choose from: {known}")

    def agree_with(self, other: "Options") -> bool:
        """Whether `other` asks for the values that were read here. Naming a default changes nothing."""
        same = [other.read(name, *how) == self.read(name, *how) for name, how in list(self._known.items())]
        other.reject_unknown()
        return all(same)


@dataclass(frozen=True)
class Simulation:
    """What a stand-in is asked to install."""

    device_type: str
    """For one of torch's own devices, such as `xpu`, this is `simulated_xpu`."""
    package: str | None
    """The vendor's module, which the stand-in takes the place of."""
    options: Options
    platform: str = ""
    """Its name for `--device`. Two platforms may have one device type, as CUDA and ROCm do."""


_lock = threading.RLock()
_running: Simulation | None = None
_complete = False


def simulated_device() -> str | None:
    return _running.device_type if _running else None


def simulated_platform() -> str | None:
    return _running.platform if _running else None


def mark_running(simulation: Simulation) -> None:
    """The simulator calls this as it takes the slot."""
    global _running
    _running = simulation


def _slot_holder() -> str | None:
    """The backend in torch's one slot for devices that it does not know itself."""
    name = torch.device(_FREE_SLOT).type
    return name if name != _FREE_SLOT or hasattr(torch, name) else None


def is_torchs_own(device_type: str) -> bool:
    try:
        return torch.device(device_type).type != torch.device(_FREE_SLOT).type
    except RuntimeError:
        return False


def simulated_type(device_type: str) -> str:
    """The type that the device has over the simulator, which cannot take one of torch's own names."""
    return _RENAMED + device_type if is_torchs_own(device_type) else device_type


def real_type(device_type: str) -> str:
    return device_type.removeprefix(_RENAMED)


def obstacle(device_type: str) -> str | None:
    """Why no process could simulate this device type."""
    if device_type == "cpu":
        return "it runs on the CPU as it is; simulate an accelerator, such as sim, rocm or a plugin's"
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 11):
        return f"the simulator needs torch 2.11 or later, and this is {torch.__version__}"
    return None


def conflict(wanted: Simulation) -> str | None:
    """Why this process cannot simulate what a fresh one could."""
    with _lock:
        if _running is None:
            holder = _slot_holder()
            return holder and f"this process has loaded the real {holder} backend"
        name = _running.platform or _running.device_type
        if not _complete:
            return f"the stand-in for {name} failed halfway in this process"
        if (_running.device_type, _running.platform) != (wanted.device_type, wanted.platform):
            return f"this process already simulates {name}"
        if not _running.options.agree_with(wanted.options):
            return f"this process already simulates {name} with other options"
        return None


def start(wanted: Simulation, stand_in: str | None) -> None:
    """Installs the stand-in for the life of the process, unless it is there already."""
    global _complete
    name = wanted.platform or wanted.device_type
    with _lock:
        if reason := conflict(wanted):
            raise DeviceUnavailable(
                f"cannot simulate {name}: {reason}; use a new process, with TORCH_DEVICE_BACKEND_AUTOLOAD=0"
            )
        if _running is not None:
            return
        module, _, function = (stand_in or GENERIC_STAND_IN).partition(":")
        try:
            getattr(importlib.import_module(module), function)(wanted)
        except Error:
            raise
        except Exception as error:
            raise DeviceUnavailable(f"the stand-in for {name} does not install: {describe(error)}") from error
        if simulated_device() != wanted.device_type:
            raise DeviceUnavailable(f"the stand-in {stand_in} must call omnihal.platforms.sim.install")
        _complete = True
