"""What a request answered, and how closely two answers must agree."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field

import av
import numpy as np
from PIL import Image

TOLERANCE = 5e-4
"""Of a logprob, and of a sample at full scale 1. The goldens have the same."""
PIXEL_TOLERANCE = 1
LOSSY_SHARE = 0.25
"""A lossy coder magnifies rounding, so its difference may have this share of the signal's deviation."""
_LOSSY = ("mp3", "opus", "aac", "jpeg", "webp")


@dataclass(frozen=True)
class Part:
    form: str
    """What holds in any precision: the format, and the length unless the model chooses it."""
    values: np.ndarray = field(repr=False)
    tolerance: float | None
    """None after a lossy coder."""

    def agrees_with(self, other: "Part") -> bool:
        """As far as the shorter goes."""
        length = min(len(self.values), len(other.values))
        ours, theirs = (each.values[:length].astype(np.float64) for each in (self, other))
        if self.tolerance is None:
            return bool(np.sqrt(np.mean((ours - theirs) ** 2)) <= LOSSY_SHARE * ours.std())
        return bool(np.all(np.abs(ours - theirs) <= self.tolerance))


Answer = Sequence[Part]


def words(text: str, form: str) -> Part:
    return Part(form, np.array([ord(each) for each in text]), 0)


def logprobs(values: Sequence[float]) -> Part:
    return Part("logprobs", np.array(values), TOLERANCE)


def audio_part(data: bytes, format: str, counted: bool = True) -> Part:
    if format == "pcm":
        samples = np.frombuffer(data, "<i2") / 2**15
    else:
        with av.open(io.BytesIO(data), "r") as file:
            samples = np.concatenate([frame.to_ndarray().ravel() for frame in file.decode(audio=0)])
        samples = samples / 2**15 if samples.dtype == np.int16 else samples
    if not len(samples):
        raise ValueError("the audio is empty")
    form = f"{format} of {len(samples)} samples" if counted else format
    return Part(form, samples.astype(np.float32), None if format in _LOSSY else TOLERANCE)


def picture(data: bytes) -> Part:
    with Image.open(io.BytesIO(data)) as image:
        format, pixels = str(image.format).lower(), np.asarray(image).ravel()
        form = f"{format} of {image.width}x{image.height}"
    return Part(form, pixels, None if format in _LOSSY else PIXEL_TOLERANCE)


def difference(expected: Answer, got: Answer, exact: bool) -> str | None:
    """Without `exact`, only of form and length."""
    if (wanted := [part.form for part in expected]) != (forms := [part.form for part in got]):
        return f"it is {forms}, and alone it was {wanted}"
    for ours, theirs in zip(expected, got, strict=True) if exact else ():
        if len(ours.values) != len(theirs.values):
            return f"{ours.form} has {len(theirs.values)} values, and alone it had {len(ours.values)}"
        if not ours.agrees_with(theirs):
            gaps = np.abs(ours.values.astype(np.float64) - theirs.values)
            first = np.argmax(gaps > (ours.tolerance or 0))
            return f"{ours.form} is off by up to {gaps.max():.3g}, from value {first} of {len(gaps)} on"
    return None


def alike(one: Answer, other: Answer) -> bool:
    """Whether one could pass for the other, but for its length."""
    return len(one) == len(other) > 0 and all(a.agrees_with(b) for a, b in zip(one, other, strict=True))
