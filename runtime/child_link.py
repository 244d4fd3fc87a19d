"""Starts a child that will open a device, joined to its parent by a socket pair that only the two hold."""

import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from omnihal.platforms.registry import child_environment

_MOST_LINKS = 253  # That one message can carry.


@dataclass(frozen=True)
class Seat:
    """A worker's first message."""

    rank: int
    folder: Path | None
    """Private to the ranks, if there are several."""

    def give(self, connection: Connection, links: Sequence[socket.socket]) -> None:
        """The child also gets its ends of the `links` to other ranks."""
        connection.send(self)
        with _as_socket(connection) as carrier:
            socket.send_fds(carrier, [b"."], [link.fileno() for link in links])

    @staticmethod
    def take(connection: Connection) -> tuple["Seat", list[Connection]]:
        seat = connection.recv()
        with _as_socket(connection) as carrier:
            descriptors = socket.recv_fds(carrier, 1, _MOST_LINKS)[1]
        return seat, [_private(descriptor) for descriptor in descriptors]


def _as_socket(connection: Connection) -> socket.socket:
    carrier = socket.socket(fileno=os.dup(connection.fileno()))
    carrier.setblocking(True)  # Whatever the default timeout is.
    return carrier


def _private(descriptor: int) -> Connection:
    os.set_inheritable(descriptor, False)
    os.set_blocking(descriptor, True)
    return Connection(descriptor)


def start_child(
    arguments: Sequence[str],
    device: str,
    simulate: bool | str,
    output: int,
    defaults: Mapping[str, str] | None = None,
) -> tuple[subprocess.Popen[bytes], Connection]:
    """Runs this interpreter with `arguments`, importing what this process would.

    All that the child prints goes to the descriptor `output`. `defaults` are variables for it to have
    unless they are set already. It leads a process group, which a terminal's Ctrl-C does not reach, and
    through which one signal reaches whatever it starts.
    """
    environment = {**(defaults or {}), **os.environ}
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONSAFEPATH": "1"}
    environment |= child_environment(device, simulate)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        child = subprocess.Popen(
            [sys.executable, *arguments, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        ours.setblocking(True)
        return child, Connection(ours.detach())


def connect_to_parent() -> Connection:
    """The child's end."""
    return _private(int(sys.argv[1]))
