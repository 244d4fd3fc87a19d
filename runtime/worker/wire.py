"""A worker process's messages to its parent. Neither side's busiest thread ever waits for the other's.

A message is a count of pieces, their sizes, and the pieces: its pickle, and then its large arrays, which only
the socket copies. The replies of a step are one message, a list.
"""

import pickle
import socket
import struct
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import Queue
from typing import Any

import numpy as np

from omnihal.runtime.extra_outputs import NO_EXTRAS
from omnihal.runtime.messages import Output, Reply

_SIZE_BYTES = 8
_READ_BYTES = 1 << 18
_DIRECT_BYTES = 1 << 16
_LARGE_ARRAY_BYTES = 1 << 13
_MOST_PIECES = 1024  # Of one system call.


def pack(replies: Sequence[Reply]) -> list[Reply | tuple[int, int]]:
    """An output that is one token and no more becomes its request's id and that token.

    A step makes hundreds of them, and a pair pickles many times faster than a record with an array.
    """
    return [
        (each.id, each.ids.item())
        if type(each) is Output
        and each.ids.size == 1
        and each.signal is each.finish_reason is None
        and each.extras is each.prompt_extras is NO_EXTRAS
        and not each.cached_tokens
        else each
        for each in replies
    ]


def unpack(packed: list[Any]) -> list[Reply]:
    tokens = iter(np.array([each[1] for each in packed if type(each) is tuple], np.int64).reshape(-1, 1, 1))
    return [Output(each[0], next(tokens)) if type(each) is tuple else each for each in packed]


class Sender:
    """Any thread may send. A thread of its own writes what is large, or does not fit the socket's buffer."""

    def __init__(self, link: socket.socket) -> None:
        self._link, self._lock = link, threading.Lock()
        self._behind: Queue[list[memoryview]] = Queue()
        threading.Thread(target=self._catch_up, daemon=True).start()

    def send(self, message: object) -> None:
        """Its arrays must not change afterwards. Drops the message if the other end has gone."""
        pieces = _pieces(message)
        with self._lock:
            is_quick = not self._behind.unfinished_tasks and sum(map(len, pieces)) <= _DIRECT_BYTES
            if sys.platform != "win32" and is_quick:  # Windows has no flag that keeps one call from waiting.
                with suppress(OSError):
                    pieces = _after(pieces, self._link.sendmsg(pieces, (), socket.MSG_DONTWAIT))
            if pieces:
                self._behind.put(pieces)

    def flush(self) -> None:
        self._behind.join()

    def _catch_up(self) -> None:
        while True:
            pieces = self._behind.get()
            with suppress(OSError):
                while pieces:
                    pieces = _after(pieces, _write(self._link, pieces))
            self._behind.task_done()


def receive_all(link: socket.socket) -> list[Any]:
    """Waits for a message, and gives all that have begun to arrive.

    It reads in as few calls as it can, since after each it must win the interpreter back from a busy thread.
    """
    arrived = memoryview(link.recv(_READ_BYTES))

    def take(*sizes: int) -> list[memoryview]:
        """Each piece has memory of its own, so that a slow reader's chunk holds no other stream's."""
        nonlocal arrived
        pieces, unfilled = [np.empty(size, np.uint8).data for size in sizes], []
        for piece in pieces:
            start, arrived = arrived[: len(piece)], arrived[len(piece) :]
            piece[: len(start)] = start
            if len(start) < len(piece):
                unfilled.append(piece[len(start) :])
        while unfilled:
            if not (count := _read(link, unfilled)):
                raise EOFError
            unfilled = _after(unfilled, count)
        return pieces

    messages: list[Any] = []
    while arrived or not messages:
        try:
            (count,) = take(_SIZE_BYTES)[0].cast("Q")
            data, *arrays = take(*take(count * _SIZE_BYTES)[0].cast("Q"))
            messages.append(pickle.loads(data, buffers=arrays))
        except (EOFError, OSError):
            if not messages:  # Otherwise they may say why the sender ended, and the next call raises.
                raise
    return messages


def _pieces(message: object) -> list[memoryview]:
    arrays: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if len(raw := buffer.raw()) < _LARGE_ARRAY_BYTES:
            return True
        arrays.append(raw)
        return False

    pieces = [memoryview(pickle.dumps(message, protocol=5, buffer_callback=stays_inside)), *arrays]
    return [memoryview(struct.pack(f"{1 + len(pieces)}Q", len(pieces), *map(len, pieces))), *pieces]


def _write(link: socket.socket, pieces: list[memoryview]) -> int:
    if sys.platform == "win32":
        return link.send(pieces[0])
    return link.sendmsg(pieces[:_MOST_PIECES])


def _read(link: socket.socket, pieces: list[memoryview]) -> int:
    if sys.platform == "win32":
        return link.recv_into(pieces[0], 0, socket.MSG_WAITALL)
    return link.recvmsg_into(pieces[:_MOST_PIECES], 0, socket.MSG_WAITALL)[0]


def _after(pieces: list[memoryview], count: int) -> list[memoryview]:
    """What is left of them after `count` bytes."""
    for index, piece in enumerate(pieces):
        if count < len(piece):
            return [piece[count:], *pieces[index + 1 :]]
        count -= len(piece)
    return []
