"""The 16-bit audio that a client has sent and that is not yet part of a turn."""


class InputBuffer:
    """Times count from the session's first sample. A piece may end in the middle of a sample."""

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self._pcm = bytearray()
        self._first = self._unread = 0  # In samples.

    def __len__(self) -> int:
        """In bytes."""
        return len(self._pcm)

    @property
    def start_ms(self) -> int:
        return self._first * 1000 // self.rate

    @property
    def end_ms(self) -> int:
        return self._end * 1000 // self.rate

    def seconds(self, size: int) -> float:
        """Of that many bytes."""
        return size // 2 / self.rate

    def add(self, pcm: bytes) -> None:
        self._pcm += pcm

    def read_new(self) -> bytes:
        """What has come since the last call. It stays in the buffer."""
        start, self._unread = max(self._unread - self._first, 0), self._end
        return bytes(self._pcm[2 * start : self._size(None)])

    def until(self, ms: int | None) -> bytes:
        """None is the end."""
        return bytes(self._pcm[: self._size(ms)])

    def drop_until(self, ms: int | None) -> None:
        size = self._size(ms)
        del self._pcm[:size]
        self._first += size // 2

    @property
    def _end(self) -> int:
        return self._first + len(self._pcm) // 2

    def _size(self, ms: int | None) -> int:
        end = self._end if ms is None else min(ms * self.rate // 1000, self._end)
        return 2 * max(end - self._first, 0)
