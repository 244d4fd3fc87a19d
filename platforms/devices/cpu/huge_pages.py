"""Moves a weight into huge pages where it lies, so that reading it waits less for address translation."""

import ctypes
import sys
import weakref
from typing import Any

from torch import Tensor

_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25

_moved: weakref.WeakSet[Any] = weakref.WeakSet()


def use_huge_pages(tensor: Tensor) -> None:
    """Most weights are smaller than a huge page, so their neighbours move too. No address or value changes.

    Linux refuses before 6.1, or when it has no such page to spare, and the weight then stays as it is.
    """
    storage = tensor.untyped_storage()
    if sys.platform == "linux" and storage not in _moved:
        _moved.add(storage)
        start = storage.data_ptr() // _HUGE_PAGE * _HUGE_PAGE
        size = -(-(storage.data_ptr() + storage.nbytes() - start) // _HUGE_PAGE) * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_COLLAPSE)
