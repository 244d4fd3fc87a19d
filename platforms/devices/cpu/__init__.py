"""The CPU."""

import ctypes
import platform as host
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from omnihal.platforms.devices.cpu import attention, experts, projection, quantised_projection, sampling, tape
from omnihal.platforms.devices.cpu.library import Library, native_library
from omnihal.platforms.devices.cpu.narrow_weights import release_copies
from omnihal.platforms.devices.cpu.pool import Pool
from omnihal.platforms.devices.cpu.torch_sampling import HOST_SAMPLER
from omnihal.platforms.interface import Graph, Platform, PlatformInfo, WorkerSettings
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.kernels.sdpa import SDPA
from omnihal.platforms.registry import Plugin

PROVIDER = "native"

_native = partial(Kernel, PROVIDER, native=True)
_NATIVE = {
    "embed": _native(projection.embed),
    "rms_norm": _native(projection.rms_norm),
    "project": _native(projection.project, declines=projection.product_declines),
    "quantised_project": _native(quantised_projection.project, declines=quantised_projection.declines),
    "route": _native(experts.route, declines=experts.route_declines),
    "experts": _native(experts.experts, declines=experts.experts_declines),
    "causal_conv": _native(projection.causal_conv, declines=projection.product_declines),
    "rope_store": _native(attention.rope_store, declines=attention.head_declines),
    "paged_attention": _native(
        attention.paged_attention, declines=attention.paged_declines, follows_length=True
    ),
    "sample": _native(sampling.sample),
}
_TORCH = {"attention": (SDPA,), "sample": (HOST_SAMPLER,)}


class CpuPlatform(Platform):
    def __init__(self, index: int = 0) -> None:
        super().__init__(index)
        self._pool: weakref.ref[Pool] | None = None  # Its graphs own it.
        self._compiling = False

    @property
    def info(self) -> PlatformInfo:
        graphs = isinstance(self._library(), Library)  # Of torch's ops alone, they would save little.
        return replace(super().info, hardware=_processor(), graphs=graphs, graph_rows=16, compiles=True)

    @contextmanager
    def configure_worker(self, rank: int, settings: WorkerSettings) -> Iterator[None]:
        self._compiling = settings.compile
        with super().configure_worker(rank, settings):
            yield

    def capture(self) -> AbstractContextManager[Graph]:
        pool = (self._pool() if self._pool else None) or Pool()
        self._pool = weakref.ref(pool)
        return tape.record(pool)

    def kernels(self, op: str) -> Sequence[Kernel]:
        plain = _TORCH.get(op, ())
        if op not in _NATIVE:
            return plain
        library = self._library()
        if isinstance(library, str):
            return Kernel.absent(PROVIDER, library), *plain
        return replace(_NATIVE[op], version=library.version), *plain

    def release_memory(self) -> None:
        release_copies()
        if sys.platform == "linux":
            with suppress(AttributeError):  # Only glibc has it, and keeps freed tensors' pages without it.
                ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))

    def _library(self) -> Library | str:
        """Compiled code cannot go in a graph, and the kernels would leave it nothing to run."""
        return "compile is set" if self._compiling else native_library()


def _processor() -> str:
    try:
        match = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    except OSError:
        match = None
    return match[1] if match else host.machine()


PLUGIN = Plugin(CpuPlatform, interface=1, priority=0, proven=True)
