"""Sums and gathers between the processes of one machine, over torch.distributed."""

import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from omnihal.platforms.errors import DeviceUnavailable
from omnihal.platforms.interface import Platform

_TIMEOUT = timedelta(days=1)  # The caller watches for stalls, since it can tell whose they are.
_GLOO_DEVICES = ("cpu", "sim")


def check_collectives() -> None:
    if not dist.is_available():
        raise DeviceUnavailable(
            f"several ranks need torch.distributed, and torch {torch.__version__} is built without it; "
            "install another build, or leave tensor_parallel and cfg_parallel at 1"
        )


class Communicator:
    """Joins some of the processes. Their calls must match in order and size."""

    def __init__(self, platform: Platform, group: "dist.ProcessGroup") -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()
        self._is_gloo = platform.info.collective_backend == "gloo"
        self._through_host = self._is_gloo and platform.device.type not in _GLOO_DEVICES
        # A vendor's library connects at its first call, which must not fall inside a capture.
        gathered = torch.zeros(self.size, 1, device=platform.device)
        self.sum(gathered)
        self.gather(gathered, torch.zeros(1, device=platform.device))
        platform.synchronize()

    def sum(self, x: Tensor) -> None:
        staged = x.cpu() if self._through_host else x
        dist.all_reduce(staged, group=self._group)
        if self._through_host:
            x.copy_(staged)

    def gather(self, target: Tensor, x: Tensor) -> None:
        """Fills `target`, [size, *x.shape]."""
        if self._is_gloo:  # Its own gather copies on another thread, outside the execution mode.
            target.zero_()[self.rank].copy_(x)
            self.sum(target)
        else:
            gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # Its newer name.
            gather(target.view(-1), x.view(-1), group=self._group)


def join(platform: Platform, rank: int, size: int, store: Path) -> None:
    """Returns once all the processes have named the same new file. Changes this one for good."""
    backend = platform.info.collective_backend
    loopback = "lo0" if any(name == "lo0" for _, name in socket.if_nameindex()) else "lo"
    for library in ("gloo", backend):
        os.environ.setdefault(f"{library.upper()}_SOCKET_IFNAME", loopback)
    meeting = dist.FileStore(str(store), size)
    meeting.set_timeout(_TIMEOUT)
    dist.init_process_group(backend, store=meeting, rank=rank, world_size=size, timeout=_TIMEOUT)


def split(platform: Platform, parts: Sequence[Sequence[int]]) -> Communicator:
    """This process's part. Every process passes the same parts, and is in one of them."""
    if len(parts) == 1:
        return Communicator(platform, dist.group.WORLD)  # type: ignore[arg-type]
    groups = {tuple(part): dist.new_group(list(part), _TIMEOUT) for part in parts}
    return Communicator(platform, next(group for part, group in groups.items() if dist.get_rank() in part))


def leave() -> None:
    """The device must be idle, and every graph that holds a collective released."""
    dist.destroy_process_group()
