"""Starts a child that will open a device, joined to its parent by a socket pair that only the two hold."""

import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from omnihal.platforms.registry import child_environment


def hang_up(connection: Connection) -> None:
    """Wakes every thread that is blocked on it, which closing it would not."""
    with suppress(OSError), as_socket(connection) as carrier:
        carrier.shutdown(socket.SHUT_RDWR)


def as_socket(connection: Connection) -> socket.socket:
    """Another descriptor for it, to be closed separately."""
    carrier = socket.socket(fileno=socket.dup(connection.fileno()))
    carrier.setblocking(True)  # Whatever the default timeout is.
    return carrier


def _own_group_with(end: socket.socket) -> dict[str, Any]:
    """Popen's arguments for a child that leads a process group, and inherits only that socket."""
    if sys.platform == "win32":
        end.set_inheritable(True)
        startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [end.fileno()]})
        return {"startupinfo": startup, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"pass_fds": [end.fileno()], "start_new_session": True}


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
            **_own_group_with(theirs),
        )
        ours.setblocking(True)
        return child, Connection(ours.detach())


def connect_to_parent() -> Connection:
    """The child's end."""
    end = socket.socket(fileno=int(sys.argv[1]))
    end.set_inheritable(False)
    end.setblocking(True)
    return Connection(end.detach())
