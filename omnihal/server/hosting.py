"""Hosts the application in uvicorn, from the listening socket to the last signal."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

import uvicorn

from omnihal.platforms.ops.selection import dtype_name
from omnihal.runtime.errors import InvalidRequest
from omnihal.server.app import create_app
from omnihal.server.connections import configure
from omnihal.server.gate import is_loopback
from omnihal.server.service import Service

log = logging.getLogger("omnihal")

DRAIN_SECONDS, EXIT_SECONDS = 20, 8  # Together inside the 30 s after which Kubernetes kills.
LINGER_SECONDS = 5
_DESCRIPTORS = 65_536
_POLL_SECONDS = 0.05


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first.
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).split(" (while")[0]
        raise InvalidRequest(f"cannot listen on {host}:{port}: {cause}; change --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def host(service: Service, listener: socket.socket) -> None:
    """Returns after a signal. Raises if the model does not load, or its worker cannot be kept running."""
    if service.options.api_key is None and not is_loopback(listener.getsockname()[0]):
        log.warning("anyone who can reach %s can use this server; set --api-key", _url(listener))
    _allow_connections()
    config = configure(create_app(service), listener, service.options.stall_seconds, service.budget)
    gc.freeze()  # A full collection of what the imports made would hold up every stream.
    asyncio.run(_Server(config, service, listener).run_until_stopped())
    if service.supervisor.failure:
        raise service.supervisor.failure


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, listener: socket.socket) -> None:
        super().__init__(config)
        self._service, self._listener = service, listener
        self._deadline = float("inf")

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handling cuts WebSockets short, and then dies of the signal."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        yield

    async def run_until_stopped(self) -> None:
        watching = asyncio.create_task(self._watch())
        await self.serve([self._listener])
        watching.cancel()

    def _stop(self) -> None:
        again = self._service.phase == "stopping"
        self._deadline = monotonic() + (0 if again else DRAIN_SECONDS)
        self._service.drain()
        if not again and self._service.admitted:
            log.warning("stopping: requests have %d s to finish, or until a second signal", DRAIN_SECONDS)

    async def _watch(self) -> None:
        service, announced = self._service, False
        while service.phase not in ("stopping", "failed"):
            if not announced and service.phase == "ready":
                print(f"omnihal: {_announcement(service, self._listener)}", file=sys.stderr, flush=True)
                announced = True
            await asyncio.sleep(_POLL_SECONDS)
        if service.phase == "failed" and announced:
            await asyncio.sleep(LINGER_SECONDS)  # For a probe to see the 503.
        while service.admitted and monotonic() < self._deadline:
            await asyncio.sleep(_POLL_SECONDS)
        if service.phase == "stopping":
            # A download, or a worker stuck on its device, would hold up the exit. The worker follows us.
            last_resort = threading.Timer(EXIT_SECONDS, os._exit, [0])
            last_resort.daemon = True
            last_resort.start()
        await asyncio.to_thread(service.close)
        self.should_exit = True


def _allow_connections() -> None:
    """The usual limit of 1024 descriptors would refuse a burst before the queue could answer it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        if 0 <= soft < _DESCRIPTORS:
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (_DESCRIPTORS if hard < 0 else min(hard, _DESCRIPTORS), hard)
            )


def _url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def _announcement(service: Service, listener: socket.socket) -> str:
    ready = service.ready
    limits, simulated = ready.limits, " (simulated)" if ready.platform.simulated else ""
    share = service.plan.settings.memory_fraction
    budget = f" within {share:.1%} of the device's memory" if share else ""
    return (
        f"serving {service.model_name} at {_url(listener)} on {ready.platform.name}{simulated} in "
        f"{dtype_name(ready.dtype)}: a KV pool of {limits.pages * limits.page_size} tokens "
        f"({ready.pool_bytes / 2**20:.0f} MiB){budget}, {limits.max_batch} requests at once, "
        f"{limits.max_context} tokens each"
    )
