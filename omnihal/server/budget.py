"""The memory that all requests' input may take together: bodies, messages, and the media that they name."""

from omnihal.server.errors import ApiError

MIB = 2**20
MAX_HELD_BYTES = 1024 * MIB
ALWAYS_GRANTED = 65_536  # So that large uploads cannot shut out ordinary requests.


class Budget:
    def __init__(self) -> None:
        self.total = 0


class Share:
    """What one request or socket holds. Its owner releases it. Use it on the event loop."""

    def __init__(self, budget: Budget) -> None:
        self.size, self._budget = 0, budget

    def resize(self, size: int) -> None:
        """429 if it cannot grow that far, and then it stays as it was."""
        total = self._budget.total + size - self.size
        if total > MAX_HELD_BYTES and size > max(self.size, ALWAYS_GRANTED):
            message = f"the requests in progress hold {MAX_HELD_BYTES // MIB} MiB together; try again"
            raise ApiError(429, message, code="queue_full")
        self._budget.total, self.size = total, size

    def add(self, size: int) -> None:
        self.resize(self.size + size)

    def release(self) -> None:
        self.resize(0)
