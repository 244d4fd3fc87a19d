"""The commands that wait for a worker."""

from queue import Empty, SimpleQueue

from omnihal.runtime.errors import EngineError
from omnihal.runtime.messages import Close, Command

CLOSED = "the model is closed"


class Inbox:
    """Takes no lock, so a finaliser may use it. Long work can see a `Close` before its turn."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Command] = SimpleQueue()
        self._closing = False

    def put(self, command: Command) -> None:
        if isinstance(command, Close):
            self._closing = True
        self._queue.put(command)

    def get(self) -> Command:
        return self._queue.get()

    def poll(self, seconds: float | None) -> Command | None:
        if seconds == 0 and self._queue.empty():
            return None
        try:
            return self._queue.get(timeout=seconds)
        except Empty:
            return None

    def check_open(self) -> None:
        if self._closing:
            raise EngineError(CLOSED)
