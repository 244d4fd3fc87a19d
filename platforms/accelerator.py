"""A Platform filled in from a torch device module, such as `torch.cuda` or `torch.musa`."""

import functools
import gc
import importlib
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from omnihal.platforms.interface import (
    Event,
    Graph,
    Memory,
    Platform,
    PlatformInfo,
    Probe,
    Stream,
    WorkerSettings,
)
from omnihal.platforms.optional_import import BrokenImport, import_optional
from omnihal.platforms.simulation import real_type

# A device allows one capture at a time, and a wait for the whole device would break it.
_capture_lock = threading.RLock()
_capture_streams: dict[tuple[object, torch.device], Any] = {}


@functools.cache
def _parameters(function: Callable[..., Any]) -> list[str] | None:
    """None where the signature does not list them."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A C++ binding.
        return None
    open_ended = any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters)
    return None if open_ended else [each.name for each in parameters]


class _Event(Event):
    def __init__(self, event: Any) -> None:
        self.event = event

    def query(self) -> bool:
        return bool(self.event.query())

    def synchronize(self) -> None:
        self.event.synchronize()


class _Stream(Stream):
    def __init__(self, module: Any, stream: Any, is_current: bool) -> None:
        self._module, self._stream, self._is_current = module, stream, is_current

    def copy(self, target: Tensor, source: Tensor) -> None:
        if self._is_current:
            target.copy_(source, non_blocking=True)
        else:
            with self._module.stream(self._stream):
                target.copy_(source, non_blocking=True)

    def record(self, event: Event) -> None:
        assert isinstance(event, _Event)
        event.event.record(self._stream)

    def wait(self, event: Event) -> None:
        assert isinstance(event, _Event)
        self._stream.wait_event(event.event)


class _Graph:
    def __init__(self, graph: Any, live: "weakref.WeakSet[_Graph]") -> None:
        self._graph, self._live = graph, live

    def replay(self) -> None:
        self._graph.replay()

    def release(self) -> None:
        with _capture_lock:
            self._live.discard(self)
            self._graph.reset()


class Accelerator(Platform):
    """Uses what `torch.<device_type>` has, and the base class's defaults for the rest."""

    package: ClassVar[str | None] = None
    """The module whose import registers the device with torch."""

    def __init__(self, index: int = 0) -> None:
        super().__init__(index)
        self._module = self._device_module()
        self._graph_class = f"{real_type(self.device_type).upper()}Graph"
        self._has_streams = self._has("Stream", "Event", "stream", "current_stream", "synchronize")
        self._pool: Any = None
        self._pool_graphs: weakref.WeakSet[_Graph] = weakref.WeakSet()

    def _device_module(self) -> Any:
        return getattr(torch, self.device_type)

    def _has(self, *names: str) -> bool:
        return all(hasattr(self._module, name) for name in names)

    @property
    def _capture_stream(self) -> Any:
        """One for the process, so that `stream` can keep clear of it."""
        key = (self._module, self.device)
        if key not in _capture_streams:
            _capture_streams.setdefault(key, self._module.Stream(self.device))
        return _capture_streams[key]

    @classmethod
    def probe(cls) -> Probe:
        try:
            if cls.package and import_optional(cls.package) is None:
                return Probe(False, f"{cls.package} is not installed; install it from your vendor")
        except BrokenImport as error:
            return Probe(False, f"{cls.package} {error}")
        module = getattr(torch, cls.device_type, None)
        if module is None and cls.package:
            return Probe(False, f"{cls.package} gives torch no {cls.device_type} backend; reinstall it")
        if module is None:
            return Probe(False, f"torch has no {cls.device_type} backend; install one")
        if not module.is_available():
            return Probe(False, f"no {cls.device_type} device is visible; check the card and its driver")
        return Probe(True)

    @property
    def info(self) -> PlatformInfo:
        base, module = super().info, self._module
        versions = base.versions
        if self.package:
            version = getattr(importlib.import_module(self.package), "__version__", "unknown")
            versions += ((self.package, str(version)),)
        defaults = () if self._has_streams else ("streams", "events", "pinning")
        return replace(
            base,
            hardware=module.get_device_name(self.device) if self._has("get_device_name") else base.name,
            versions=versions,
            device_count=module.device_count() if self._has("device_count") else 1,
            graphs=self._has_streams and self._has(self._graph_class, "graph_pool_handle"),
            defaults=defaults + (() if self._has("mem_get_info") else ("memory",)),
        )

    @contextmanager
    def configure_worker(self, rank: int, settings: WorkerSettings) -> Iterator[None]:
        if self._has("set_device"):
            self._module.set_device(self.device.index)  # Not every backend takes a torch.device.
        with super().configure_worker(rank, settings):
            yield

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        # The vendors' own `graph()` context empties the allocator's cache each time, and does not restore
        # the stream after a failure.
        module = self._module
        with _capture_lock, ExitStack() as stack:
            if gc.isenabled():  # A collection could destroy a graph or free pinned memory in mid-capture.
                gc.disable()
                stack.callback(gc.enable)
            outer = module.current_stream(self.device)
            self._capture_stream.wait_stream(outer)
            with module.stream(self._capture_stream):
                recording = self._begin_capture()
                graph = _Graph(recording, self._pool_graphs)
                try:
                    yield graph
                except BaseException:
                    with suppress(Exception):  # The first error names the cause.
                        self._end_capture(recording)
                    raise
                self._end_capture(recording)
            outer.wait_stream(self._capture_stream)
            self._pool_graphs.add(graph)

    def _begin_capture(self) -> Any:
        if not self._pool_graphs:  # A pool dies with its last graph.
            self._pool = self._module.graph_pool_handle()
        recording = getattr(self._module, self._graph_class)()
        parameters = _parameters(type(recording).capture_begin)
        if parameters is None or "capture_error_mode" in parameters:
            recording.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        else:  # Intel's graphs have no such modes.
            recording.capture_begin(pool=self._pool)
        return recording

    def _end_capture(self, recording: Any) -> None:
        try:
            recording.capture_end()
        except Exception:
            self._recover_from_capture(recording)
            raise

    def _recover_from_capture(self, recording: Any) -> None:
        """Runs on the capture stream after `capture_end` has failed.

        The allocator may still be recording to the pool, so later captures get a new one.
        """
        self._pool_graphs = weakref.WeakSet()

    def allocate_pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not self._has_streams:
            return super().allocate_pinned(shape, dtype)
        with torch.inference_mode(False):
            return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=True)

    def stream(self) -> Stream:
        if not self._has_streams:
            return super().stream()
        # torch hands streams out of a small pool, in turn. Work queued on the capture stream while another
        # engine records would end up in that engine's graph.
        reserved, stream = self._capture_stream, self._module.Stream(self.device)
        if stream == reserved:
            stream = self._module.Stream(self.device)
        return _Stream(self._module, stream, is_current=False)

    def current_stream(self) -> Stream:
        if not self._has_streams:
            return super().current_stream()
        return _Stream(self._module, self._module.current_stream(self.device), is_current=True)

    def event(self) -> Event:
        return _Event(self._module.Event()) if self._has_streams else super().event()

    def synchronize(self) -> None:
        with _capture_lock:
            if not self._has("synchronize"):
                super().synchronize()
            elif _parameters(self._module.synchronize) == []:  # As on Apple's GPUs and Gaudi.
                self._module.synchronize()
            else:
                self._module.synchronize(self.device)

    def memory(self) -> Memory:
        if not self._has("mem_get_info"):
            return super().memory()
        free, total = self._module.mem_get_info(self.device)
        return Memory(free, total)

    def release_memory(self) -> None:
        if self._has("empty_cache"):
            with _capture_lock:
                self._module.empty_cache()
                self._empty_pinned_cache()

    def _empty_pinned_cache(self) -> None:
        """torch keeps the pinned memory that was freed, and only some backends can be told not to."""
