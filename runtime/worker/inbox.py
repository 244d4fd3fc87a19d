"""The commands that wait for a worker."""

from queue import Empty, SimpleQueue

from omnihal.runtime.errors import EngineError
from omnihal.runtime.messages import Close, Command

CLOSED = "the model is closed"


class Inbox:
    """Takes no lock, so a finaliser may use it. Long work can see a `Close` before its turn."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Command] = SimpleQueue()
        self._closing = self._waiting = False
        self._visits = 0

    @property
    def progress(self) -> int | None:
        """How often the engine has looked in here. None while it waits for a command."""
        return None if self._waiting else self._visits

    def put(self, command: Command) -> None:
        if isinstance(command, Close):
            self._closing = True
        self._queue.put(command)

    def take_all(self) -> list[Command]:
        """Waits for the first. For the only reader."""
        return [self._queue.get(), *(self._queue.get() for _ in range(self._queue.qsize()))]

    def poll(self, seconds: float | None) -> Command | None:
        self._visits += 1
        if seconds == 0 and self._queue.empty():
            return None
        self._waiting = True
        try:
            return self._queue.get(timeout=seconds)
        except Empty:
            return None
        finally:
            self._waiting = False

    def check_open(self) -> None:
        self._visits += 1
        if self._closing:
            raise EngineError(CLOSED)
