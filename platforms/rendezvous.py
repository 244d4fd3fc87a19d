"""Where the processes of one model find each other, and which interface each of them listens on."""

import socket
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

_JOIN_TIMEOUT = timedelta(days=1)  # The caller watches for stalls, since it can tell whose they are.


@dataclass(frozen=True)
class FileRendezvous:
    """For the processes of one machine."""

    file: Path
    interface: str

    def open(self, size: int) -> "dist.Store":
        store = dist.FileStore(str(self.file), size)
        store.set_timeout(_JOIN_TIMEOUT)
        return store


@dataclass(frozen=True)
class NetworkRendezvous:
    host: str
    port: int
    prefix: str
    """Keeps these processes' keys apart from others in the same store."""
    interface: str
    """The network interface that this process listens on."""

    def open(self, size: int) -> "dist.Store":
        store = dist.TCPStore(self.host, self.port, timeout=_JOIN_TIMEOUT, wait_for_workers=False)
        return dist.PrefixStore(self.prefix, store)

    def serve(self) -> "dist.Store":
        """The store listens until it is dropped. Left to open its own socket, it would take every address."""
        family, *_, where = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
        with socket.create_server(where[:2], family=family) as listener:  # type: ignore[arg-type]
            return dist.TCPStore(
                self.host,
                self.port,
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )


Rendezvous = FileRendezvous | NetworkRendezvous
