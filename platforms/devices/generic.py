"""Any torch backend, through `torch.accelerator`. Each feature is used only once it has worked in a trial."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from omnihal.platforms import simulation
from omnihal.platforms.accelerator import Accelerator
from omnihal.platforms.collectives import usual_backend
from omnihal.platforms.failed_capture import reset_generator
from omnihal.platforms.interface import PlatformInfo, Probe
from omnihal.platforms.kernel import FLOAT_DTYPES, Kernel
from omnihal.platforms.kernels.sdpa import SDPA
from omnihal.platforms.presence import accelerator_type
from omnihal.platforms.registry import Plugin

_CURRENT = "generic"
"""The device type that stands for torch's current accelerator."""
_has_graphs: dict[torch.device, bool] = {}


class GenericPlatform(Accelerator):
    device_type = _CURRENT

    def __init__(self, index: int = 0) -> None:
        self._name = simulation.real_type(self.device_type)
        if self.device_type == _CURRENT:
            self.device_type = str(accelerator_type())  # type: ignore[misc]
        super().__init__(index)
        if self.device not in _has_graphs:
            _has_graphs[self.device] = self._has_streams and _works(self._try_a_graph)

    @classmethod
    def probe(cls) -> Probe:
        if cls.device_type != _CURRENT:
            return super().probe()
        if (current := accelerator_type()) is None:
            return Probe(False, f"torch {torch.__version__} has no accelerator; install a vendor's backend")
        if current != _CURRENT and current == simulation.simulated_device():
            return Probe(False, "torch's accelerator is the simulator in this process; start a new one")
        if not torch.accelerator.is_available():
            return Probe(False, f"no {current} device is visible; check the card and its driver")
        return Probe(True)

    def _device_module(self) -> Any:
        return _tried_module(self.device)

    @property
    def info(self) -> PlatformInfo:
        base, dtypes = super().info, working_dtypes(self.device)
        return replace(
            base,
            name=self._name,
            dtypes=dtypes,
            default_dtype=torch.bfloat16 if torch.bfloat16 in dtypes else torch.float32,
            graphs=_has_graphs[self.device],
            collective_backend=usual_backend(self.device_type),
        )

    def kernels(self, op: str) -> Sequence[Kernel]:
        return (SDPA,) if op == "attention" else ()

    def _new_graph(self, pool: object = None) -> Any:
        return vars(torch.accelerator)["Graph"](pool=pool, capture_error_mode="thread_local")  # From 2.13.

    def _begin_capture(self) -> Any:
        recording = self._new_graph(self._pool if self._pool_graphs else None)
        recording.capture_begin()
        return recording

    def _end_capture(self, recording: Any) -> None:
        super()._end_capture(recording)
        self._pool = recording.pool()  # `torch.accelerator` names a pool only through a graph that uses it.

    def _recover_from_capture(self, recording: Any) -> None:
        super()._recover_from_capture(recording)
        with suppress(Exception):  # The capture's own error names the cause.
            reset_generator(self._new_graph(), self.device)

    def _try_a_graph(self) -> bool:
        with self.execution_mode():
            count = torch.zeros(1, dtype=torch.float32, device=self.device)
            with self.capture() as graph:
                count.add_(1)
            try:
                graph.replay()
                graph.replay()
                return count.item() == 2
            finally:
                graph.release()


class _Module:
    """The names of `torch.cuda` that `Accelerator` uses."""

    def __init__(self, **names: object) -> None:
        vars(self).update(names)


@functools.cache
def _tried_module(device: torch.device) -> _Module:
    api: Any = torch.accelerator
    own = getattr(torch, device.type)
    names: dict[str, Any] = {}

    def offer(name: str, function: Callable[..., object], *arguments: object) -> None:
        with suppress(Exception):
            function(*arguments)
            names.setdefault(name, function)

    offer("device_count", lambda: own.device_count())
    offer("get_device_name", lambda device: own.get_device_name(device.index), device)
    if device.type == accelerator_type():
        offer("set_device", api.set_device_index, device.index)
        offer("synchronize", api.synchronize, device)
        offer("mem_get_info", lambda device: _figures(*api.get_memory_info(device)), device)
        offer("empty_cache", lambda: api.empty_cache())
        if "synchronize" in names and _works(lambda: _try_streams(device)):
            names |= {"Stream": torch.Stream, "Event": functools.partial(torch.Event, device)}
            names |= {"stream": _on_stream, "current_stream": api.current_stream}
    # Before torch 2.10, and in backends that do not serve `torch.accelerator`, only the module has these.
    offer("set_device", lambda index: own.set_device(index), device.index)
    offer("mem_get_info", lambda device: _figures(*own.mem_get_info(device.index)), device)
    offer("empty_cache", lambda: own.empty_cache())
    return _Module(**names)


def _figures(free: int, total: int) -> tuple[int, int]:
    if not (total > 0 and 0 <= free <= total):
        raise RuntimeError(f"the backend says that {free} bytes of {total} are free")
    return free, total


@contextmanager
def _on_stream(stream: torch.Stream) -> Iterator[None]:
    outer = torch.accelerator.current_stream(stream.device)
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(outer)


def _try_streams(device: torch.device) -> bool:
    """Downloads on a second stream, after an event."""
    pinned = torch.zeros(8, dtype=torch.float32, device="cpu", pin_memory=True)
    current, side = torch.accelerator.current_stream(device), torch.Stream(device)
    if not pinned.is_cpu or side == current:
        return False
    computed, copied = torch.Event(device), torch.Event(device)
    ones = torch.ones(8, dtype=torch.float32, device=device)
    computed.record(current)
    side.wait_event(computed)
    with _on_stream(side):
        pinned.copy_(ones, non_blocking=True)
    copied.record(side)
    copied.synchronize()
    current.wait_stream(side)
    return copied.query() and bool((pinned == 1).all())


@functools.cache
def working_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    """float32, and each 16-bit dtype in which the device gets a small product right."""

    def multiplies(dtype: torch.dtype) -> bool:
        x = torch.ones(16, 16, dtype=dtype, device="cpu").to(device)
        return bool(((x @ x).cpu() == 16).all())

    return tuple(d for d in FLOAT_DTYPES if d == torch.float32 or _works(functools.partial(multiplies, d)))


def _works(trial: Callable[[], bool]) -> bool:
    try:
        return trial()
    except torch.OutOfMemoryError:
        raise  # It says nothing of the feature.
    except Exception:
        return False


PLUGIN = Plugin(GenericPlatform, interface=1, priority=10)
