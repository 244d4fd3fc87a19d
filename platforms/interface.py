"""The Platform: what a device can do. The base class works on any torch device."""

import platform as host
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from omnihal.platforms import simulation
from omnihal.platforms.compiler import compiler_options
from omnihal.platforms.errors import DeviceUnavailable, describe
from omnihal.platforms.flags import hold_true_float32
from omnihal.platforms.host_cores import default_threads, using_threads
from omnihal.platforms.host_memory import host_memory
from omnihal.platforms.kernel import FLOAT_DTYPES, Kernel
from omnihal.platforms.onednn import limit_shape_caches


@dataclass(frozen=True)
class Probe:
    usable: bool
    reason: str = ""
    """Why not, and what to install."""


@dataclass(frozen=True)
class PlatformInfo:
    name: str
    """What users pass to `--device`. It may differ from the torch device type, as ROCm's does."""
    hardware: str
    versions: tuple[tuple[str, str], ...]
    device_count: int = 1
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
    default_dtype: torch.dtype = torch.float32
    graphs: bool = False
    compiles: bool = False
    """`torch.compile` has a backend for this device."""
    collective_backend: str = "gloo"
    defaults: tuple[str, ...] = ("streams", "events", "pinning", "memory")
    """What the device lacks, and gets from the base class instead."""
    simulated: bool = False
    graph_rows: int | None = None
    """A prompt's chunk of more tokens than this runs eagerly: padding would cost more than a graph saves."""
    shares_host_memory: bool = False
    """Its tensors take the host's RAM. Otherwise the base class's memory figures say nothing about it."""
    accumulates: bool = False
    """`Tensor.addmm_` works, and spares a pass over each residual."""

    @property
    def knows_memory(self) -> bool:
        return self.shares_host_memory or "memory" not in self.defaults

    @property
    def is_host(self) -> bool:
        """It is the host's own processor, and not a GPU that shares its RAM."""
        return self.shares_host_memory and "memory" in self.defaults


@dataclass(frozen=True)
class WorkerSettings:
    dtype: torch.dtype
    compile: bool = False
    threads: int | None = None
    own_process: bool = False
    """False in a thread of the caller's process, where `threads` and `compile` do not apply."""
    ranks: int = 1
    """How many workers share this machine's cores."""


@dataclass(frozen=True)
class Memory:
    free: int
    total: int


class Graph(Protocol):
    """Recorded device work. It reads and writes the very tensors that it did during the capture."""

    def replay(self) -> None: ...

    def release(self) -> None: ...


class Event:
    """A point in a stream. On a synchronous device it has always been reached."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Blocks the host until the device reaches the point."""


class Stream:
    """An ordered queue of device work. This default has copies finish before they return."""

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queues a copy between pinned and device memory. Leave both alone until a later event passes."""
        target.copy_(source)

    def record(self, event: Event) -> None:
        """Moves the event to the end of the work queued so far."""

    def wait(self, event: Event) -> None:
        """Holds this stream's later work, and not the host, until the event passes."""


class Platform:
    """Says what hardware can do, never what a model wants.

    A port sets `device_type` and overrides what its device does better than these defaults.
    """

    device_type: ClassVar[str] = "cpu"

    def __init__(self, index: int = 0) -> None:
        self.device = torch.device("cpu" if self.device_type == "cpu" else f"{self.device_type}:{index}")

    @classmethod
    def probe(cls) -> Probe:
        """Whether the platform is usable, and if not, why and what to install. Initialises no device."""
        try:
            torch.device(cls.device_type)
        except RuntimeError as error:
            return Probe(False, f"torch has no {cls.device_type} backend; install one ({describe(error)})")
        return Probe(True)

    @property
    def info(self) -> PlatformInfo:
        return PlatformInfo(
            name=simulation.real_type(self.device_type),
            hardware=host.machine(),
            versions=(("torch", torch.__version__),),
            simulated=simulation.simulated_device() == self.device_type,
            shares_host_memory=self.device_type == "cpu",
        )

    @contextmanager
    def configure_worker(self, rank: int, settings: WorkerSettings) -> Iterator[None]:
        """Binds the device and sets threads, math flags and compiler options for the worker's life.

        Runs inside the worker, never in its parent.
        """
        if self.device_type in ("cpu", simulation.simulated_device()):
            limit_shape_caches()
        threads = default_threads()
        if settings.own_process:
            threads = settings.threads or max(threads // settings.ranks, 1)
        with ExitStack() as stack:
            stack.enter_context(hold_true_float32())  # 16-bit models compute some parts in float32.
            stack.enter_context(using_threads(threads))
            if settings.own_process and settings.compile:
                stack.enter_context(compiler_options())
            yield

    def execution_mode(self) -> AbstractContextManager[object]:
        """The one context in which warm-up, capture, replay and eager steps all run."""
        return torch.inference_mode()

    def capture(self) -> AbstractContextManager[Graph]:
        """Records the enclosed work without running it. Called only where `info.graphs` is true.

        Graphs share one memory pool, so a tensor made inside holds a replay's result only until another
        graph is captured or replayed.
        A failed capture leaves the device usable.
        """
        raise DeviceUnavailable(f"{self.info.name} has no graphs")

    def kernels(self, op: str) -> Sequence[Kernel]:
        """Candidates for an op, best first. The op's reference always follows them."""
        return ()

    def allocate_pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Host staging memory. Always an ordinary tensor, whatever mode the caller is in."""
        with torch.inference_mode(False):
            return torch.empty(tuple(shape), dtype=dtype, device="cpu")

    def stream(self) -> Stream:
        """A new stream."""
        return Stream()

    def current_stream(self) -> Stream:
        """The stream on which this thread's torch calls run."""
        return Stream()

    def event(self) -> Event:
        return Event()

    def synchronize(self) -> None:
        """Blocks the host until the device is idle."""
        if self.device.type != "cpu":
            torch.zeros(1, device=self.device).cpu()

    def memory(self) -> Memory:
        """Free and total bytes. The default is the host's."""
        return Memory(*host_memory())

    def release_memory(self) -> None:
        """Hands cached, unused memory back to the system."""
