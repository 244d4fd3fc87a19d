"""The owner of all KV pages: counted references, and reuse of pages by their content."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

SPARE_PAGE = 0
"""Padding rows write here. The pool's own pages are numbered from 1."""


class PagePool:
    def __init__(self, pages: int, evicting: Callable[[int, bytes], None] | None = None) -> None:
        """`evicting` hears of each cached page that is taken for another use, and of its key."""
        self.total, self._evicting = pages, evicting
        self._references: dict[int, int] = {}
        self._blank = list(range(pages, SPARE_PAGE, -1))
        self._cached: OrderedDict[int, None] = OrderedDict()  # Unreferenced but reusable, oldest first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_of

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._cached)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix. It takes no reference."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def acquire(self, shared: Sequence[int], fresh: int, headroom: int = 0) -> list[int] | None:
        """References `shared` and `fresh` new pages, or none if fewer than `headroom` would stay free."""
        if fresh + sum(page in self._cached for page in shared) + headroom > self.free:
            return None
        for page in shared:
            self._cached.pop(page, None)
            self._references[page] = self._references.get(page, 0) + 1
        return [*shared, *(self._take() for _ in range(fresh))]

    def _take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            del self._page_of[key := self._key_of.pop(page)]
            if self._evicting:
                self._evicting(page, key)
        self._references[page] = 1
        return page

    def next_evicted(self, fresh: int) -> list[tuple[int, bytes]]:
        """The cached pages that taking this many would evict, with their keys."""
        return [(page, self._key_of[page]) for page in islice(self._cached, max(fresh - len(self._blank), 0))]

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full page, which nobody will write again, for reuse."""
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key], self._key_of[page] = page, key

    def retract(self, page: int) -> None:
        """Undoes `publish`."""
        del self._page_of[self._key_of.pop(page)]
        if page in self._cached:
            del self._cached[page]
            self._blank.append(page)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prefix outlives its continuation.
            if page not in self._references:
                raise RuntimeError(f"page {page} is released but not held")
            self._references[page] -= 1
            if self._references[page] == 0:
                del self._references[page]
                if page in self._key_of:
                    self._cached[page] = None
                else:
                    self._blank.append(page)
