"""What a device is. A child asks, since a process that has opened a device keeps some of its memory."""

import json
import sys
from dataclasses import asdict, dataclass

from ci.compare.steps import StepFailed, Steps

_MARK = "device: "


@dataclass(frozen=True)
class Device:
    name: str
    """As `--device` takes it, but never `auto`."""
    description: str
    simulated: bool
    on_host: bool
    free: int
    half: str
    """The 16-bit type to use."""

    @staticmethod
    def find(name: str, simulate: bool, steps: Steps) -> "Device":
        command = [sys.executable, "-m", "ci.compare.probe", name, *["simulate"] * simulate]
        try:
            output = steps.run(f"opening {name}", command, variables_for(name, simulate))
        except StepFailed as failure:
            *earlier, last = failure.output.splitlines() or [""]
            cause = f"{failure.cause}: {last}"
            raise StepFailed(failure.step, cause, failure.output if earlier else "") from None
        return Device(**json.loads(output.rpartition(_MARK)[2].splitlines()[0]))


def variables_for(name: str, simulate: bool) -> dict[str, str]:
    """A vendor's backend would take the simulator's slot."""
    return {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"} if simulate or name == "sim" else {}


def _describe(name: str, simulate: bool) -> Device:
    import torch

    from omnihal import DeviceUnavailable
    from omnihal.platforms import open_platform

    try:
        platform = open_platform(name, simulate)
    except DeviceUnavailable as error:
        sys.exit(str(error))
    info, memory = platform.info, platform.memory()
    about = [
        f"{info.name}{' (simulated)' * info.simulated}: {info.device_count} x {info.hardware}",
        f"{memory.free / 2**30:.0f} of {memory.total / 2**30:.0f} GiB free",
        *(" ".join(version) for version in info.versions),
    ]
    return Device(
        info.name if name == "auto" else name,
        ", ".join(about),
        info.simulated,
        info.simulated or platform.device == torch.device("cpu"),
        memory.free,
        "bfloat16" if torch.bfloat16 in info.dtypes else "float16",
    )


if __name__ == "__main__":
    print(_MARK + json.dumps(asdict(_describe(sys.argv[1], "simulate" in sys.argv[2:]))))
