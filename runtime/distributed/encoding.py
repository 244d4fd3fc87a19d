"""Messages between ranks, as JSON followed by the bytes of their arrays.

They may come from a network, so reading one imports nothing, and builds only plain values, arrays, our
errors, and our records, whose fields are set directly.
"""

import dataclasses
import io
import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from omnihal.platforms.errors import Error

_PLAIN = (bool, int, float, str, type(None))
_COLLECTIONS: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def encode(message: object) -> bytes:
    blobs: list[bytes] = []
    tree = json.dumps(_flatten(message, blobs), separators=(",", ":"))
    return b"".join([tree.encode(), b"\n", *blobs])


def decode(data: bytes) -> Any:
    stream = io.BytesIO(data)
    return _build(json.loads(stream.readline()), stream)


def _flatten(value: Any, blobs: list[bytes]) -> object:
    """Whatever is not plain becomes a list that starts with its kind."""
    kind = type(value)
    if isinstance(value, _PLAIN):
        return value
    if kind in _COLLECTIONS.values():
        return [kind.__name__, *(_flatten(item, blobs) for item in value)]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        blobs.append(value.tobytes())
        return ["array", value.nbytes, value.dtype.str, *value.shape]
    if isinstance(value, bytes):
        blobs.append(value)
        return ["bytes", len(value)]
    name = f"{kind.__module__}:{kind.__name__}"
    if isinstance(value, Mapping):
        name, parts = "dict", list(value.items())
    elif isinstance(value, Error | tuple):
        parts = list(value.args if isinstance(value, Error) else value)
    else:
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [name, *(_flatten(part, blobs) for part in parts)]


def _build(tree: Any, blobs: io.BytesIO) -> Any:
    if type(tree) is not list:
        return tree
    name, *parts = tree
    if name == "bytes":
        return blobs.read(parts[0])
    if name == "array":
        return np.frombuffer(blobs.read(parts[0]), parts[1]).reshape(parts[2:]).copy()
    parts = [_build(part, blobs) for part in parts]
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](parts)
    return dict(parts) if name == "dict" else _record(name, parts)


def _record(name: str, parts: list[Any]) -> object:
    module, _, class_name = name.partition(":")
    kind = vars(sys.modules[module]).get(class_name) if module in sys.modules else None
    if isinstance(kind, type):
        if issubclass(kind, Error):
            return kind(*parts)
        is_ours = kind.__module__.startswith("omnihal.")  # Another library's may act when hashed or freed.
        if is_ours and issubclass(kind, tuple):
            return tuple.__new__(kind, parts)
        if is_ours and dataclasses.is_dataclass(kind):
            record = object.__new__(kind)
            for field, part in zip(dataclasses.fields(kind), parts, strict=True):
                object.__setattr__(record, field.name, part)
            return record
    raise ValueError(f"a rank's message names {name!r}, which is no record that this rank knows")
