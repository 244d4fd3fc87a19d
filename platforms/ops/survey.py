"""What is usable on this machine, and which kernels one platform takes."""

from dataclasses import dataclass

import torch

from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.interface import WorkerSettings
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.op import describe_sizes
from omnihal.platforms.ops.selection import Choice, Selector, dtype_name
from omnihal.platforms.registry import open_platform, parse_device, platform_names, probe


@dataclass(frozen=True)
class PlatformRow:
    name: str
    usable: bool
    simulated: bool
    reason: str


@dataclass(frozen=True)
class DeviceRow:
    name: str
    hardware: str
    simulated: bool
    versions: dict[str, str]
    dtypes: tuple[str, ...]
    default_dtype: str
    graphs: bool
    collective_backend: str
    defaults: tuple[str, ...]


@dataclass(frozen=True)
class KernelRow:
    op: str
    dtype: str
    sizes: str
    kernel: str
    passed_over: tuple[str, ...]


@dataclass(frozen=True)
class Survey:
    platforms: tuple[PlatformRow, ...]
    device: DeviceRow
    kernels: tuple[KernelRow, ...]
    fallbacks: tuple[str, ...]


def survey(device: str, simulate: bool | str, all_sizes: bool) -> Survey:
    """An op's first example is one token at a real model's size."""
    probes = {name: probe(name) for name in platform_names()}  # Before a simulator takes a vendor's name.
    platform = open_platform(device, simulate)
    info, fallbacks = platform.info, Fallbacks()
    simulated = {"sim", parse_device(device)[0]} if info.simulated else {"sim"}
    selector = Selector(platform, fallbacks)
    with platform.configure_worker(0, WorkerSettings(torch.float32)), platform.execution_mode():
        choices = [
            selector.choose(op, spec._replace(dtype=dtype))
            for op in OPS.values()
            for dtype in info.dtypes
            for spec in op.examples[: None if all_sizes else 1]
        ]
    return Survey(
        tuple(
            PlatformRow(name, p.usable, name in simulated and (p.usable or name == info.name), p.reason)
            for name, p in probes.items()
        ),
        DeviceRow(
            info.name,
            info.hardware,
            info.simulated,
            dict(info.versions),
            tuple(map(dtype_name, info.dtypes)),
            dtype_name(info.default_dtype),
            info.graphs,
            info.collective_backend,
            info.defaults,
        ),
        tuple(map(_kernel_row, choices)),
        tuple(map(str, fallbacks.all())),
    )


def _kernel_row(choice: Choice) -> KernelRow:
    dtype, sizes = dtype_name(choice.spec.dtype), describe_sizes(choice.spec)
    return KernelRow(choice.op.name, dtype, sizes, choice.provider, choice.passed_over)
