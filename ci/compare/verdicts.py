"""Whether two sides' results for a case agree, and by how much they do not."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ci.compare.report import Finding, Status
from ci.compare.side import Arrays


@dataclass(frozen=True)
class Tolerance:
    logit: float
    """A choice that the official code ranks this little below its own is a near tie. Also for logprobs."""
    signal: float
    """For a waveform, pixels or an embedding: the norm of the difference, over the official norm."""
    clip_frames: float
    """The share of a clip's frames whose codes may differ, since nearest entries can tie."""


FLOAT32 = Tolerance(logit=0.002, signal=0.001, clip_frames=0.1)
SIXTEEN_BITS = Tolerance(logit=1.0, signal=0.1, clip_frames=0.1)

_Verdict = tuple[bool, str]


def judge(name: str, ours: Arrays, official: Arrays, tolerance: Tolerance) -> Iterator[Finding]:
    for key, (what, compare) in _COMPARISONS.items():
        if key in ours and key in official:
            agrees, detail = compare(key, ours, official, tolerance)
            yield Finding(f"{name}: {what}", Status.PASSED if agrees else Status.DIFFERS, detail)
        elif key in ours or (key in official and official[key].size):
            yield Finding(f"{name}: {what}", Status.DIFFERS, "only one side has any")


def _prompt(key: str, ours: Arrays, official: Arrays, tolerance: Tolerance) -> _Verdict:
    mine, theirs = ours[key].tolist(), official[key].tolist()
    if mine == theirs:
        return True, f"{len(mine)} equal ids"
    at = next(i for i, (a, b) in enumerate(zip([*mine, None], [*theirs, None], strict=False)) if a != b)
    return False, (
        f"{len(mine)} ids against the official {len(theirs)}; "
        f"from {at} on, {mine[at : at + 5]} against {theirs[at : at + 5]}"
    )


def _choices(key: str, ours: Arrays, official: Arrays, tolerance: Tolerance) -> _Verdict:
    mine, theirs, margins = ours[key], official[key], official["margins"]
    if len(mine) != len(theirs) or not len(mine):
        return False, f"the official code made {len(theirs)} choices, and omnihal {len(mine)}"
    agrees = bool((margins <= tolerance.logit).all())
    if agrees and (mine == theirs).all():
        return True, f"{len(mine)} equal"
    others = np.flatnonzero((mine != theirs) | np.isnan(margins))
    at = others[0]
    place = "frame {}, codebook {}".format(*divmod(at, 16)) if "audio" in ours else f"token {at}"
    return agrees, (
        f"{len(others)} of {len(mine)} differ{', all near ties' * agrees}. The first is {place}: {mine[at]} "
        f"where the official code prefers {theirs[at]} by {margins[at]:.2g}. The widest margin is "
        f"{margins.max():.2g} (limit {tolerance.logit:g})"
    )


def _logprobs(key: str, ours: Arrays, official: Arrays, tolerance: Tolerance) -> _Verdict:
    if mismatch := _mismatch(ours[key], official[key]):
        return False, mismatch
    error = np.abs(ours[key] - official[key]).max()
    return bool(error <= tolerance.logit), f"off by at most {error:.2g} (limit {tolerance.logit:g})"


def _signal(key: str, ours: Arrays, official: Arrays, tolerance: Tolerance) -> _Verdict:
    mine, theirs = ours[key].astype(np.float64), official[key].astype(np.float64)
    if key == "audio" and len(theirs) == len(mine) + 1:
        theirs = theirs[1:]  # The official cut after a clip is rounded down, and may keep its last sample.
    if mismatch := _mismatch(mine, theirs):
        return False, mismatch
    error = np.linalg.norm(mine - theirs) / max(float(np.linalg.norm(theirs)), 1e-12)
    return bool(error <= tolerance.signal), (
        f"off by {error:.2g} of its norm (limit {tolerance.signal:g}), "
        f"and by at most {np.abs(mine - theirs).max():.2g}"
    )


def _clip(key: str, ours: Arrays, official: Arrays, tolerance: Tolerance) -> _Verdict:
    if mismatch := _mismatch(ours[key], official[key]):
        return False, mismatch
    others, frames = int((ours[key] != official[key]).any(axis=1).sum()), len(ours[key])
    limit = max(1, int(tolerance.clip_frames * frames))
    return others <= limit, f"{others} of {frames} frames differ (limit {limit})"


def _text(key: str, ours: Arrays, official: Arrays, tolerance: Tolerance) -> _Verdict:
    mine, theirs = str(ours[key]), str(official[key])
    return (True, f"`{mine[:60]!r}`") if mine == theirs else (False, f"`{mine!r}` against `{theirs!r}`")


def _mismatch(mine: NDArray[Any], theirs: NDArray[Any]) -> str:
    if mine.shape == theirs.shape and mine.size:
        return ""
    return f"the shape is {mine.shape}, and the official one {theirs.shape}"


_COMPARISONS: dict[str, tuple[str, Callable[[str, Arrays, Arrays, Tolerance], _Verdict]]] = {
    "prompt_ids": ("prompt", _prompt),
    "speaker": ("speaker embedding", _signal),
    "clip_codes": ("clip's codes", _clip),
    "choices": ("choices", _choices),
    "logprobs": ("logprobs", _logprobs),
    "text": ("text", _text),
    "audio": ("waveform", _signal),
    "pixels": ("pixels", _signal),
}
