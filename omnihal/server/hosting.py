"""Hosts the application in uvicorn, from the listening socket to the last signal."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from time import monotonic

import uvicorn

from omnihal.platforms.ops.selection import dtype_name
from omnihal.runtime.errors import InvalidRequest
from omnihal.server import access_log
from omnihal.server.access import is_loopback
from omnihal.server.app import create_app
from omnihal.server.connections import configure
from omnihal.server.heap import collect_in_lulls
from omnihal.server.server import Server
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


def host(server: Server, listener: socket.socket) -> None:
    """Returns after a signal. Raises if the model does not load, or its worker cannot be kept running."""
    if server.options.api_key is None and not is_loopback(listener.getsockname()[0]):
        log.warning("anyone who can reach %s can use this server; set --api-key", _url(listener))
    if server.options.api_key is None and "*" in server.options.allowed_origins:
        log.warning("any site that you visit can use this server; set --api-key, or name the origins")
    if server.options.access_log:
        access_log.to_standard_output()
    _allow_connections()
    config = configure(create_app(server), listener, server.options.stall_seconds, server.budget)
    asyncio.run(_Host(uvicorn.Server(config), server, listener).run())
    if server.supervisor.failure:
        raise server.supervisor.failure


class _Host:
    """Runs uvicorn, and ends it once the server has drained or failed."""

    def __init__(self, web: uvicorn.Server, server: Server, listener: socket.socket) -> None:
        self._web, self._server, self._listener = web, server, listener
        self._deadline = float("inf")

    async def run(self) -> None:
        watching = asyncio.create_task(self._watch())
        collecting = asyncio.create_task(collect_in_lulls(lambda: self._server.admitted > 0))
        await self._web.serve([self._listener])
        watching.cancel()
        collecting.cancel()

    def _stop(self) -> None:
        again = self._server.phase == "stopping"
        self._deadline = monotonic() + (0 if again else DRAIN_SECONDS)
        self._server.drain()
        if not again and self._server.admitted:
            log.warning("stopping: requests have %d s to finish, or until a second signal", DRAIN_SECONDS)

    async def _watch(self) -> None:
        loop = asyncio.get_running_loop()
        # These replace uvicorn's handlers, which cut WebSockets short and then die of the signal.
        for number in (signal.SIGINT, signal.SIGTERM):
            if sys.platform == "win32":  # Its event loop takes no signal handlers.
                signal.signal(number, lambda *_: loop.call_soon_threadsafe(self._stop))
            else:
                loop.add_signal_handler(number, self._stop)
        server, announced = self._server, False
        while server.phase not in ("stopping", "failed"):
            if not announced and server.phase == "ready":
                for service in server.services:
                    print(f"omnihal: {_announcement(service, self._listener)}", file=sys.stderr, flush=True)
                announced = True
            await asyncio.sleep(_POLL_SECONDS)
        if server.phase == "failed" and announced:
            await asyncio.sleep(LINGER_SECONDS)  # For a probe to see the 503.
        while server.admitted and monotonic() < self._deadline:
            await asyncio.sleep(_POLL_SECONDS)
        if server.phase == "stopping":
            # A download, or a worker stuck on its device, would hold up the exit. The worker follows us.
            last_resort = threading.Timer(EXIT_SECONDS, os._exit, [0])
            last_resort.daemon = True
            last_resort.start()
        await asyncio.to_thread(server.close)
        self._web.should_exit = True


def _allow_connections() -> None:
    """The usual limit of 1024 descriptors would refuse a burst before the queue could answer it."""
    if sys.platform == "win32":  # It has no such limit.
        return
    import resource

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
