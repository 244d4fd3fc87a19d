"""Which pages the host keeps for the device, and which of them have yet to be copied there."""

from collections.abc import Iterable

from omnihal.runtime.kv.page_pool import PagePool


class HostTier:
    """A second pool, whose pages are called places. A page that is restored keeps its place.

    So it is copied to the host only once, however often it leaves the device.
    """

    def __init__(self, places: int) -> None:
        self.pool = PagePool(places)
        self.unsaved: dict[int, int] = {}
        """By place, a page of the device. It must be copied before the next launch can overwrite it."""

    def keep(self, page: int, key: bytes) -> None:
        """Gives a page a place, that of the least recently used if need be."""
        known = self.pool.match([key])
        if (places := self.pool.acquire(known, 0 if known else 1)) is None:
            return  # Every place is held for a sequence that is being restored.
        if not known:
            self.pool.publish(places[0], key)
            self.unsaved[places[0]] = page
        self.pool.release(places)

    def hold(self, keys: Iterable[bytes]) -> list[int]:
        """The places of the longest run that it has. None is given away until it is released."""
        return self.pool.acquire(self.pool.match(keys), 0) or []

    def drop_unsaved(self) -> None:
        """For when those pages cannot be copied. They will be computed again."""
        for place in self.unsaved:
            self.pool.retract(place)
        self.unsaved.clear()
