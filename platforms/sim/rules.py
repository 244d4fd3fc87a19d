"""The rules that differ between devices, and the options that switch them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from omnihal.platforms.simulation import Options

_UNITS = {"": 1, "B": 1, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30, "KB": 10**3, "MB": 10**6, "GB": 10**9}
_SWITCHES = ("float64", "float32_rms_norm", "rng_inference_tensor", "default_generator_only")


@dataclass(frozen=True)
class Rules:
    """The defaults are the strictest, so that code which passes them is portable."""

    memory: int = 8 * 2**30
    graphs: bool = True
    bfloat16: bool = True
    float64: bool = False
    float32_rms_norm: bool = True
    host_trips: str = "refuse"
    """For ops that some devices compute on the host: `refuse`, count as a `wait`, or `off`."""
    rng_inference_tensor: bool = True
    default_generator_only: bool = True
    refusals: Mapping[str, Callable[..., str | None]] = field(default_factory=dict)
    """By aten op name: given the op's arguments, why the device refuses the call, or None."""
    tf32: Callable[[], bool] = lambda: False
    """Asked at each float32 matrix product: whether the device rounds its factors to TF32."""

    def switched_by(self, options: Options) -> "Rules":
        """`graphs` and `bfloat16` are left to the stand-in, since a vendor ties them to an architecture."""
        return replace(
            self,
            memory=options.read("memory", str(self.memory), _parse_bytes),
            host_trips=options.choice("host_trips", self.host_trips, ("refuse", "wait", "off")),
            **{name: options.switch(name, getattr(self, name)) for name in _SWITCHES},  # type: ignore[arg-type]
        )


def _parse_bytes(text: str) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([A-Z]*)", text.upper())
    if not match or match[2] not in _UNITS:
        raise ValueError("write a size such as 512MiB or 2GiB")
    return int(float(match[1]) * _UNITS[match[2]])
