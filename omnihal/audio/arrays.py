"""Audio that a user holds as an array or a tensor."""

import numbers
import reprlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnihal.runtime.errors import InvalidRequest


def frames_and_rate(source: Any, what: str, kinds: str, bare_rate: int) -> tuple[NDArray[Any], int]:
    """[n, channels], with no copy of an array. `kinds` lists all that the caller takes."""
    rate: Any = bare_rate
    if hasattr(source, "audio") and hasattr(source, "sample_rate"):
        source, rate = source.audio, source.sample_rate
    elif isinstance(source, tuple | list) and len(source) == 2:
        source, rate = source
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or rate % 1:
        raise InvalidRequest(
            f"in (array, sample_rate), the rate must be a whole number, not {reprlib.repr(rate)}"
        )
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported it.
    if torch and isinstance(source, torch.Tensor):
        source = (source.float() if source.dtype == torch.bfloat16 else source).numpy(force=True)
    try:
        array = np.asarray(source)
    except (ValueError, TypeError):  # Rows of unequal length.
        array = np.asarray(None)
    if not array.ndim:
        raise InvalidRequest(f"{what} must be {kinds}, not {type(source).__name__}")
    if array.ndim > 2 or array.dtype.kind not in "fiu":
        raise InvalidRequest(
            f"{what} must be floats or integers of shape [n], [n, channels] or [channels, n], "
            f"not {array.dtype} of shape {list(array.shape)}"
        )
    frames = array[:, None] if array.ndim == 1 else array.T if len(array) < array.shape[1] else array
    return frames, int(rate)  # type: ignore[call-overload]


def in_a_wav_type(frames: NDArray[Any], what: str) -> NDArray[Any]:
    kind, width = frames.dtype.kind, frames.itemsize
    if kind == "f":
        return frames.astype("<f4" if width <= 4 else "<f8", copy=False)
    if width == 8:
        # No audio has 64 bits. These are Python's integers, whose scale only their values tell.
        for dtype in ("<i2", "<i4"):
            if np.array_equal(narrow := frames.astype(dtype), frames):
                return narrow
        raise InvalidRequest(f"{what}'s integers pass 32 bits; pass floats from -1 to 1")
    wanted = "u" if width == 1 else "i"
    if kind != wanted:
        frames = frames.astype(np.int64) + 2 ** (8 * width - 1) * (1 if wanted == "u" else -1)
    return frames.astype(f"<{wanted}{width}", copy=False)
