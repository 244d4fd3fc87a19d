"""Process-wide settings that are held while any worker needs them, and restored after the last."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

_lock = threading.Lock()
_held: dict[Hashable, tuple[int, Any]] = {}  # key -> (holders, the value before the first)


@contextmanager
def _hold(key: Hashable, read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> Iterator[None]:
    with _lock:
        holders, before = _held.get(key) or (0, read())
        write(value)
        _held[key] = (holders + 1, before)
    try:
        yield
    finally:
        with _lock:
            holders, before = _held.pop(key)
            if holders > 1:
                _held[key] = (holders - 1, before)
            else:
                write(before)


def hold_flag(owner: object, name: str, value: object) -> AbstractContextManager[None]:
    """Sets `owner.name` until the last context that holds it ends; they may end in any order."""
    return _hold((id(owner), name), lambda: getattr(owner, name), lambda v: setattr(owner, name, v), value)


def hold_true_float32() -> AbstractContextManager[None]:
    """Keeps torch from computing float32 matrix products in TF32 or bfloat16."""
    return _hold("float32 products", _read_precision, _write_precision, ("highest", ()))


def _precision_owners() -> list[Any]:
    """torch 2.9 added a setting for each backend beside the global one."""
    owners = [torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)]
    return [owner for owner in owners if hasattr(owner, "fp32_precision")]


def _read_precision() -> tuple[str, tuple[str, ...]]:
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # The program set only a backend's value, so the global one has its default.
        overall = "highest"
    return overall, tuple(owner.fp32_precision for owner in _precision_owners())


def _write_precision(precision: tuple[str, tuple[str, ...]]) -> None:
    overall, each = precision
    torch.set_float32_matmul_precision(overall)
    for owner, value in zip(_precision_owners(), each, strict=False):
        # A backend with no setting of its own reads as the global one, and must go on following it.
        owner.fp32_precision = "none"
        if owner.fp32_precision != value:
            owner.fp32_precision = value
