"""One check of the conformance kit, and the ways in which it ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from omnihal.platforms.errors import Error
from omnihal.platforms.interface import Platform, WorkerSettings
from omnihal.platforms.ops.comparison import HOST, Disagreement, compare
from omnihal.platforms.ops.selection import dtype_name

CheckFunction = Callable[[Platform], str | None]


class Failed(Error):
    """The platform breaks its contract. Any other error that a check raises fails it too."""


class Unsupported(Error):
    """The platform does not claim what the check tests."""


@dataclass(frozen=True)
class Row:
    """One check. Plugins import it under this name."""

    name: str
    run: CheckFunction
    """Called outside `configure_worker` and the execution mode. It may return a remark for the report."""
    remedy: str
    exclusive: bool = False
    """It reads figures of the whole device, so no other check may run meanwhile."""
    last: bool = False
    """It provokes the driver, so no other check should follow it in its process."""
    first: bool = False
    """It needs kernels that have not yet met large sizes in its process."""


class CheckList(list[Row]):
    def add(self, name: str, remedy: str, **order: bool) -> Callable[[CheckFunction], CheckFunction]:
        def register(check: CheckFunction) -> CheckFunction:
            self.append(Row(name, check, remedy, **order))
            return check

        return register


@contextmanager
def working(platform: Platform, dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """The state in which an engine uses its platform."""
    if dtype not in platform.info.dtypes:
        raise Unsupported(f"the device has no {dtype_name(dtype)}")
    with platform.configure_worker(0, WorkerSettings(dtype)), platform.execution_mode():
        yield


def require(condition: object, failure: str) -> None:
    if not condition:
        raise Failed(failure)


def require_close(actual: Tensor, expected: Tensor, subject: str, tolerance: float = 0) -> None:
    try:
        compare(actual.to(HOST), expected.to(HOST), tolerance)
    except Disagreement as error:
        raise Failed(f"{subject}: {error}") from None


def ramp(start: int = 0) -> Tensor:
    """Small whole numbers on the host, whose sums and products float32 holds exactly."""
    return torch.arange(start, start + 64, dtype=torch.float32, device=HOST)


def touch_device(platform: Platform) -> None:
    """Raises what queued work has left behind, or if the device can no longer be used at all."""
    platform.synchronize()
    require_close(ramp().to(platform.device), ramp(), "a copy to the device and back")
