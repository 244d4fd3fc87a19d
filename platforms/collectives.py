"""Collectives and messages between the processes of one model, over torch.distributed."""

import os
import sys
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from omnihal.platforms.errors import DeviceUnavailable
from omnihal.platforms.interface import Platform
from omnihal.platforms.rendezvous import Rendezvous

_TIMEOUT = timedelta(days=1)  # The caller watches for stalls, since it can tell whose they are.
_FOR_EVER = timedelta(days=36_500)  # An idle process waits for a message.
_HEAD_BYTES, _SIZE_BYTES = 1024, 8
_MOST_UNFINISHED = 256
"""Pieces on one channel to one process. The results of the longest pipeline's batches are fewer."""
_GLOO_DEVICES = ("cpu", "sim")


def check_collectives() -> None:
    if sys.platform == "win32":
        raise DeviceUnavailable("Windows runs one rank; leave each *_parallel setting at 1")
    if not dist.is_available():
        raise DeviceUnavailable(
            f"several ranks need torch.distributed, and torch {torch.__version__} is built without it; "
            "install another build, or leave each *_parallel setting at 1"
        )


def usual_backend(device_type: str) -> str:
    """The vendor's library, where this torch has it."""
    backend = dist.Backend.default_device_backend_map.get(device_type) if dist.is_available() else None
    return backend if backend and dist.is_backend_available(backend) else "gloo"


def passes_through_host(platform: Platform) -> bool:
    """Whether its collectives wait for copies to the host, which no graph can hold."""
    return platform.info.collective_backend == "gloo" and platform.device.type not in _GLOO_DEVICES


class Communicator:
    """Joins some of the processes. Their calls must match in order and size."""

    def __init__(self, platform: Platform, group: "dist.ProcessGroup") -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()
        self._is_gloo = platform.info.collective_backend == "gloo"
        self._through_host = passes_through_host(platform)
        # A vendor's library connects at its first call, which must not fall inside a capture.
        gathered = torch.zeros(self.size, 1, device=platform.device)
        self.sum(gathered)
        self.gather(gathered, torch.zeros(1, device=platform.device))
        self.broadcast(gathered)
        platform.synchronize()

    def sum(self, x: Tensor) -> None:
        staged = x.cpu() if self._through_host else x
        dist.all_reduce(staged, group=self._group)
        if self._through_host:
            x.copy_(staged)

    def broadcast(self, x: Tensor) -> None:
        """Overwrites `x` with the first process's."""
        staged = x.cpu() if self._through_host else x
        dist.broadcast(staged, dist.get_global_rank(self._group, 0), self._group)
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


class World:
    """All the processes. Messages are bytes, go over gloo, and never touch a device."""

    def __init__(self, rendezvous: Rendezvous, rank: int, size: int) -> None:
        """Returns once all have come. Changes this process for good."""
        self._rank, self._size, self._interface = rank, size, rendezvous.interface
        self._listen_with("gloo")
        self._store = rendezvous.open(size)
        self._hosts: Any = dist.ProcessGroupGloo(
            dist.PrefixStore("messages", self._store), rank, size, _TIMEOUT
        )
        self._unfinished: dict[tuple[int, int], deque[dist.Work]] = defaultdict(deque)
        self._heads: dict[tuple[int, int], tuple[bytearray, dist.Work]] = {}

    def send(self, data: bytes, rank: int, channel: int) -> None:
        """Waits only for a receiver that is far behind. A channel keeps its messages' order.

        A receiver must know a piece's size, so a message is a head of a fixed size, and then any rest.
        """
        framed = bytearray(len(data).to_bytes(_SIZE_BYTES, "little") + data).ljust(_HEAD_BYTES)
        whole = torch.frombuffer(framed, dtype=torch.uint8)
        sends = self._unfinished[rank, channel]
        sends.append(self._hosts.send([whole[:_HEAD_BYTES]], rank, 2 * channel))
        if len(framed) > _HEAD_BYTES:
            sends.append(self._hosts.send([whole[_HEAD_BYTES:]], rank, 2 * channel + 1))
        _finish(sends, _MOST_UNFINISHED)

    def flush(self) -> None:
        """Waits until all that was sent has left, and frees it."""
        for sends in self._unfinished.values():
            _finish(sends, 0)

    def receive(self, rank: int, channel: int) -> bytes:
        """It asks for the next head at once, which saves that message a round trip."""
        asked = self._heads.pop((rank, channel), None)
        data, work = asked or self._ask(_HEAD_BYTES, rank, 2 * channel)
        work.wait(_FOR_EVER)
        if (end := _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES], "little")) > _HEAD_BYTES:
            rest, work = self._ask(end - _HEAD_BYTES, rank, 2 * channel + 1)
            work.wait(_FOR_EVER)
            data = data + rest
        with suppress(RuntimeError):  # This may have been the sender's last message.
            self._heads[rank, channel] = self._ask(_HEAD_BYTES, rank, 2 * channel)
        return bytes(data[_SIZE_BYTES:end])

    def join_devices(self, platform: Platform) -> None:
        backend = platform.info.collective_backend
        self._listen_with(backend)
        store = dist.PrefixStore("devices", self._store)
        dist.init_process_group(
            backend, store=store, rank=self._rank, world_size=self._size, timeout=_TIMEOUT
        )

    def split(self, platform: Platform, parts: Sequence[Sequence[int]]) -> Communicator | None:
        """This process's part, if it is in one. Every process passes the same parts."""
        if [len(part) for part in parts] == [self._size]:
            return Communicator(platform, dist.group.WORLD)  # type: ignore[arg-type]
        groups = [(part, dist.new_group(list(part), _TIMEOUT)) for part in parts]
        return next((Communicator(platform, group) for part, group in groups if self._rank in part), None)

    def leave(self) -> None:
        """The device must be idle, and every graph that holds a collective released."""
        self.flush()
        dist.destroy_process_group()

    def _listen_with(self, library: str) -> None:
        """Left alone, each takes the address of the machine's name, or any other that it finds."""
        os.environ.setdefault(f"{library.upper()}_SOCKET_IFNAME", self._interface)

    def _ask(self, size: int, rank: int, tag: int) -> tuple[bytearray, "dist.Work"]:
        data = bytearray(size)
        return data, self._hosts.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, tag)


def _finish(sends: "deque[dist.Work]", left: int) -> None:
    while len(sends) > left:
        sends.popleft().wait(_FOR_EVER)
