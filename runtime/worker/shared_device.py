"""Lets several models of one process share a device, with each taking a large KV pool by default."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from omnihal.platforms.errors import Error
from omnihal.platforms.registry import parse_device
from omnihal.runtime.engine.loaded_model import Job
from omnihal.runtime.errors import OutOfMemory
from omnihal.runtime.worker.client import Client, Link

_started: weakref.WeakKeyDictionary[Client, str] = weakref.WeakKeyDictionary()
"""Each one's `device` setting."""


def start_clients(jobs: Sequence[Job]) -> list[Client]:
    """In one worker. If they find too little room, earlier models shrink their pools and these load again."""
    link, device = None, jobs[0].settings.device
    if any(neighbour.ready.may_shrink for neighbour in _awake_on(device)):
        with suppress(OutOfMemory):
            link = Link([replace(job, may_reclaim=True) for job in jobs])
    if link is None:
        _shrink(_awake_on(device))
        link = Link(jobs)
    clients = [Client(link, model) for model in range(len(jobs))]
    _started.update(dict.fromkeys(clients, device))
    return clients


def wake_client(client: Client) -> None:
    """If other models have taken its room while it slept, they and it shrink their pools."""
    try:
        client.wake()
    except OutOfMemory:
        if not (neighbours := _awake_on(_started[client])):
            raise
        _shrink([client, *neighbours])
        client.wake()


def _shrink(clients: list[Client]) -> None:
    for client in clients:
        if client.ready.may_shrink:
            with suppress(Error):  # A worker that has stopped holds no memory.
                client.shrink_pool()


def _awake_on(device: str) -> list[Client]:
    """Those that may hold memory on this device."""
    name, index = parse_device(device)
    return [
        client
        for client, theirs in list(_started.items())
        if not (client.asleep or client.stopped)
        and parse_device(theirs)[1] == index
        and name in ("auto", parse_device(theirs)[0], client.ready.platform.name)
    ]
